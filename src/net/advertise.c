#include "net/advertise.h"

#include "base/file.h"
#include "base/system.h"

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
