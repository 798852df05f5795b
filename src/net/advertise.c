#include "net/advertise.h"

#include "base/file.h"
#include "base/system.h"
#include "base/table.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

ferry_status ferry_advertisement_init(ferry_advertisement *advertisement, const char *place,
                                      ferry_error *error) {
    if (place && (ferry_address_parse(place, &advertisement->file, NULL) != FERRY_OK ||
                  advertisement->file.scheme != FERRY_SCHEME_FILE)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s must be file:///path, with a path of up to %d bytes, not "
                          "\"%.300s\"",
                          ferry_option("advertise"), FERRY_MAX_HOST_BYTES - 1, place);
    }
    return FERRY_OK;
}

bool ferry_address_is_folder(const ferry_address *address) {
    struct stat found;
    return address->scheme == FERRY_SCHEME_FILE &&
           (address->name[strlen(address->name) - 1] == '/' ||
            (stat(address->name, &found) == 0 && S_ISDIR(found.st_mode)));
}

static bool enter_folder(ferry_address *address, const char *name) {
    size_t size = strlen(address->name);
    size_t room = sizeof address->name - size;
    const char *slash = address->name[size - 1] == '/' ? "" : "/";
    return (size_t)snprintf(address->name + size, room, "%s%s", slash, name) < room;
}

// The name follows from the address, so a server replaces what a killed one left at that address.
static ferry_status name_own_file(ferry_address *file, const char *line, ferry_error *error) {
    if (mkdir(file->name, ACCESSPERMS) != 0 && errno != EEXIST) {
        return ferry_fail_file(error, "make", file->name);
    }
    char name[32];
    snprintf(name, sizeof name, "server-%016" PRIx64, ferry_hash_bytes(0, line, strlen(line)));
    return enter_folder(file, name)
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT,
                            "the folder of %s leaves no room in %d bytes for a file's name",
                            ferry_option("advertise"), FERRY_MAX_HOST_BYTES - 1);
}

ferry_status ferry_advertisement_post(ferry_advertisement *advertisement, ferry_address address,
                                      const char *postscript, ferry_error *error) {
    if (advertisement->file.scheme != FERRY_SCHEME_FILE) {
        return FERRY_OK;
    }
    // Clients have other working directories. A path that no socket could have helps none of them.
    char path[PATH_MAX];
    if (address.scheme == FERRY_SCHEME_UNIX && address.name[0] != '/' &&
        realpath(address.name, path) && strlen(path) < sizeof((struct sockaddr_un){0}.sun_path)) {
        snprintf(address.name, sizeof address.name, "%.255s", path);
    }
    char line[FERRY_MAX_ADDRESS_BYTES];
    ferry_address_print(&address, line);
    if (ferry_address_is_folder(&advertisement->file)) {
        FERRY_TRY(name_own_file(&advertisement->file, line, error));
    }
    char text[2 * FERRY_MAX_ADDRESS_BYTES];
    snprintf(text, sizeof text, "%s\n%s", line, postscript);
    ferry_draft draft;
    ferry_status status = ferry_draft_open(&draft, advertisement->file.name, error);
    if (status == FERRY_OK) {
        status = ferry_draft_write(&draft, text, strlen(text), error);
    }
    if (status == FERRY_OK) {
        fstat(draft.fd, &advertisement->written);
        status = ferry_draft_commit(&draft, error);
    }
    ferry_draft_close(&draft);
    return status;
}

void ferry_advertisement_withdraw(const ferry_advertisement *advertisement) {
    const struct stat *written = &advertisement->written;
    struct stat found;
    // Inode numbers are reused, so the time counts too.
    if (written->st_size > 0 && lstat(advertisement->file.name, &found) == 0 &&
        found.st_ino == written->st_ino &&
        memcmp(&found.st_mtim, &written->st_mtim, sizeof found.st_mtim) == 0) {
        unlink(advertisement->file.name);
    }
}

ferry_status ferry_address_follow(ferry_address *address, ferry_error *error) {
    char content[2 * FERRY_MAX_ADDRESS_BYTES] = "";
    int fd = open(address->name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : read(fd, content, sizeof content - 1);
    ferry_status status = size < 0 ? ferry_fail_errno(error, "cannot read the file") : FERRY_OK;
    ferry_close(&fd);
    if (status != FERRY_OK) {
        return status;
    }
    const char *text = content + strspn(content, BYTE_ORDER_MARK);
    if (ferry_trim(&text) == 0) {
        return ferry_fail(error, FERRY_UNAVAILABLE, "the file is empty");
    }
    ferry_error problem;
    status = ferry_address_parse(text, address, &problem);
    if (status == FERRY_OK && address->scheme == FERRY_SCHEME_FILE) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "the file only names another file");
    }
    return status == FERRY_OK ? status
                              : ferry_fail(error, status, "in the file, %s", problem.message);
}

ferry_status ferry_folder_read(const ferry_address *folder, ferry_address_list *list,
                               ferry_error *error) {
    DIR *entries = opendir(folder->name);
    if (!entries) {
        return errno == ENOENT ? ferry_fail(error, FERRY_NOT_FOUND, "there is no such folder")
                               : ferry_fail_errno(error, "cannot read the folder");
    }
    ferry_error absence;
    ferry_fail(&absence, FERRY_NOT_FOUND, "no server advertises in the folder");
    ferry_status status = FERRY_OK;
    while (status == FERRY_OK) {
        errno = 0;
        const struct dirent *entry = readdir(entries); // NOLINT(concurrency-mt-unsafe): its own.
        if (!entry) {
            status = errno ? ferry_fail_errno(error, "cannot read the folder") : FERRY_OK;
            break;
        }
        ferry_address address = *folder;
        if (entry->d_name[0] == '.' || !enter_folder(&address, entry->d_name)) {
            continue;
        }
        ferry_error problem;
        ferry_status found = ferry_address_follow(&address, &problem);
        if (found == FERRY_OK) {
            status = ferry_address_list_add(list, &address, error);
        } else if (found == FERRY_RESOURCE_EXHAUSTED) {
            status = ferry_fail_with(error, &problem);
        } else {
            ferry_fail(&absence, FERRY_NOT_FOUND, "no server advertises in the folder; %s: %s",
                       entry->d_name, problem.message);
        }
    }
    closedir(entries);
    return status == FERRY_OK && list->count == 0 ? ferry_fail_with(error, &absence) : status;
}
