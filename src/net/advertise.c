#include "net/advertise.h"

#include "base/system.h"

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
                          "advertise must be file:///path, with a path of up to %d bytes, not "
                          "\"%.300s\"",
                          FERRY_MAX_HOST_BYTES - 1, place);
    }
    return FERRY_OK;
}

static ferry_status fail_on_file(ferry_error *error, const char *action, const char *path) {
    int failure = errno;
    char text[FERRY_MAX_ADDRESS_BYTES + 32];
    snprintf(text, sizeof text, "cannot %s %s", action, path);
    errno = failure;
    return ferry_fail_errno(error, text);
}

ferry_status ferry_advertisement_post(ferry_advertisement *advertisement, const char *address,
                                      ferry_error *error) {
    if (advertisement->file.scheme != FERRY_SCHEME_FILE) {
        return FERRY_OK;
    }
    const char *path = advertisement->file.name;
    char temporary[FERRY_MAX_ADDRESS_BYTES + 32];
    snprintf(temporary, sizeof temporary, "%s.%" PRIx64 ".tmp", path, (uint64_t)ferry_now_ns());
    int fd = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    ferry_status status = FERRY_OK;
    if (fd < 0 || dprintf(fd, "%s\n", address) < 0 || fsync(fd) != 0 ||
        fstat(fd, &advertisement->written) != 0 || rename(temporary, path) != 0) {
        status = fail_on_file(error, "advertise the address in", path);
        unlink(temporary);
    }
    ferry_close(&fd);
    return status;
}

void ferry_advertisement_withdraw(ferry_advertisement *advertisement) {
    const struct stat *written = &advertisement->written;
    struct stat found;
    // Inode numbers are reused, so the time counts too.
    if (written->st_size > 0 && lstat(advertisement->file.name, &found) == 0 &&
        found.st_ino == written->st_ino &&
        memcmp(&found.st_mtim, &written->st_mtim, sizeof found.st_mtim) == 0) {
        unlink(advertisement->file.name);
    }
    advertisement->written = (struct stat){0};
}

ferry_status ferry_address_follow(ferry_address *address, ferry_error *error) {
    char content[2 * FERRY_MAX_ADDRESS_BYTES] = "";
    int fd = open(address->name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : read(fd, content, sizeof content - 1);
    ferry_status status = size < 0 ? fail_on_file(error, "read", address->name) : FERRY_OK;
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
