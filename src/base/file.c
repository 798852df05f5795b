#include "base/file.h"

#include "base/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_DRAFTS = 1024, // Of one file at one time.
    MAX_GAP = 16,      // Unused numbers in a row, after which no more drafts are looked for.
    MAX_LINKS = 40,    // As in the kernel.
};

static ferry_status status_of(int number) {
    switch (number) {
    case ENOENT:
        return FERRY_NOT_FOUND;
    case EACCES:
    case EPERM:
    case EROFS:
        return FERRY_PERMISSION_DENIED;
    case EDQUOT:
    case EFBIG:
    case EMFILE:
    case ENFILE:
    case ENOMEM:
    case ENOSPC:
        return FERRY_RESOURCE_EXHAUSTED;
    default:
        return FERRY_FAILED_PRECONDITION;
    }
}

ferry_status ferry_fail_file(ferry_error *error, const char *verb, const char *path) {
    int number = errno;
    char text[128];
    return ferry_fail(error, status_of(number), "cannot %s \"%.300s\": %s", verb, path,
                      strerror_r(number, text, sizeof text));
}

static ferry_status check_regular(const struct stat *info, const char *path, ferry_error *error) {
    return S_ISREG(info->st_mode)
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT, "\"%.300s\" is %s", path,
                            S_ISDIR(info->st_mode) ? "a folder" : "no regular file");
}

ferry_status ferry_file_open(const char *path, int *out_fd, uint64_t *out_size_bytes,
                             ferry_error *error) {
    struct stat info;
    *out_fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // A pipe would wait for a writer.
    if (*out_fd < 0 || fstat(*out_fd, &info) != 0) {
        return ferry_fail_file(error, "read", path);
    }
    *out_size_bytes = (uint64_t)info.st_size;
    return check_regular(&info, path, error);
}

// Whether the draft's name still stands for `fd`.
static bool is_named(const ferry_draft *draft, int fd) {
    struct stat opened;
    struct stat named;
    return fstat(fd, &opened) == 0 &&
           fstatat(draft->folder_fd, draft->draft_name, &named, AT_SYMLINK_NOFOLLOW) == 0 &&
           opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

static void name_draft(ferry_draft *draft, int number) {
    snprintf(draft->draft_name, sizeof draft->draft_name, ".%.200s.draft%d", draft->name, number);
}

// A writer keeps its draft locked, so one that can be locked has lost its writer. Returns whether
// there was a draft to look at.
static bool remove_if_abandoned(const ferry_draft *draft) {
    // NFS locks only what is open for writing, but a read-only file's draft is read-only too.
    int flags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
    int fd = openat(draft->folder_fd, draft->draft_name, flags | O_WRONLY);
    if (fd < 0 && errno == EACCES) {
        fd = openat(draft->folder_fd, draft->draft_name, flags | O_RDONLY);
    }
    if (fd < 0) {
        return false;
    }
    if (flock(fd, LOCK_EX | LOCK_NB) == 0 && is_named(draft, fd)) {
        unlinkat(draft->folder_fd, draft->draft_name, 0);
    }
    ferry_close(&fd);
    return true;
}

// Writers that finished leave gaps between the drafts of those that were killed.
static void remove_abandoned(ferry_draft *draft) {
    for (int number = 0, gap = 0; number < MAX_DRAFTS && gap < MAX_GAP; number++) {
        name_draft(draft, number);
        gap = remove_if_abandoned(draft) ? 0 : gap + 1;
    }
}

// Takes the first name that no other writer has. Sets errno on failure.
static bool create_draft(ferry_draft *draft, mode_t mode) {
    remove_abandoned(draft);
    for (int number = 0; number < MAX_DRAFTS; number++) {
        name_draft(draft, number);
        draft->fd = openat(draft->folder_fd, draft->draft_name,
                           O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, mode);
        if (draft->fd < 0 && errno != EEXIST) {
            return false;
        }
        // Until it is locked, another writer may take it for abandoned.
        if (draft->fd >= 0 && (flock(draft->fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) &&
            is_named(draft, draft->fd)) {
            return true;
        }
        ferry_close(&draft->fd);
    }
    errno = EBUSY;
    return false;
}

// Follows symbolic links, even to a file that does not exist yet. Sets errno on failure.
static bool follow_links(const char *given, char path[PATH_MAX]) {
    char target[PATH_MAX];
    const char *next = given;
    size_t kept_bytes = 0;
    for (int count = 0; count <= MAX_LINKS; count++) {
        size_t next_bytes = strlen(next);
        if (next_bytes >= PATH_MAX - kept_bytes) {
            errno = ENAMETOOLONG;
            return false;
        }
        memcpy(path + kept_bytes, next, next_bytes + 1);
        ssize_t size = readlink(path, target, sizeof target - 1);
        if (size < 0) {
            return true;
        }
        target[size] = '\0';
        next = target;
        const char *slash = strrchr(path, '/');
        kept_bytes = slash && target[0] != '/' ? (size_t)(slash + 1 - path) : 0;
    }
    errno = ELOOP;
    return false;
}

// Opens the folder of the file that will be replaced. Sets errno on failure.
static bool open_folder(ferry_draft *draft) {
    char path[PATH_MAX];
    if (!follow_links(draft->path, path)) {
        return false;
    }
    char *slash = strrchr(path, '/');
    char *name = slash ? slash + 1 : path;
    size_t name_bytes = strlen(name);
    if (name_bytes == 0 || name_bytes > NAME_MAX) {
        errno = name_bytes == 0 ? ENOENT : ENAMETOOLONG;
        return false;
    }
    memcpy(draft->name, name, name_bytes + 1);
    *name = '\0';
    draft->folder_fd = open(slash ? path : ".", O_RDONLY | O_CLOEXEC | O_DIRECTORY);
    return draft->folder_fd >= 0;
}

// A child's copy of the descriptor would keep the draft locked after its writer was killed, and
// the file's space in use after it was replaced.
static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    ferry_draft *draft = FERRY_OWNER(hook, ferry_draft, fork_hook);
    if (stage == FERRY_FORK_CHILD_MEMORY) {
        ferry_close(&draft->fd);
        ferry_close(&draft->folder_fd);
        ferry_node_unlink(&hook->node);
    }
}

ferry_status ferry_draft_open(ferry_draft *draft, const char *path, ferry_error *error) {
    *draft = (ferry_draft){.path = path, .fork_hook.run = on_fork, .folder_fd = -1, .fd = -1};
    ferry_fork_add_hook(&draft->fork_hook);
    struct stat old;
    bool exists = stat(path, &old) == 0;
    // Such as a link that the kernel would not follow for this user.
    if (!exists && errno != ENOENT) {
        return ferry_fail_file(error, "write", path);
    }
    if (exists && check_regular(&old, path, error) != FERRY_OK) {
        return FERRY_INVALID_ARGUMENT;
    }
    mode_t mode = exists ? old.st_mode & ACCESSPERMS : DEFFILEMODE;
    if (!open_folder(draft) || !create_draft(draft, mode)) {
        return ferry_fail_file(error, "write", path);
    }
    if (exists) {
        fchmod(draft->fd, mode); // Gives back what the umask took.
    }
    return FERRY_OK;
}

ferry_status ferry_draft_write(ferry_draft *draft, const void *data, size_t size_bytes,
                               ferry_error *error) {
    for (size_t done_bytes = 0; done_bytes < size_bytes;) {
        ssize_t size = write(draft->fd, (const char *)data + done_bytes, size_bytes - done_bytes);
        if (size < 0 && errno != EINTR) {
            return ferry_fail_file(error, "write", draft->path);
        }
        done_bytes += (size_t)FERRY_MAX(size, 0);
    }
    return FERRY_OK;
}

ferry_status ferry_draft_commit(ferry_draft *draft, ferry_error *error) {
    if (fsync(draft->fd) != 0) {
        return ferry_fail_file(error, "write", draft->path);
    }
    if (!is_named(draft, draft->fd)) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "cannot write \"%.300s\": its draft was removed meanwhile", draft->path);
    }
    if (renameat(draft->folder_fd, draft->draft_name, draft->folder_fd, draft->name) != 0) {
        return ferry_fail_file(error, "replace", draft->path);
    }
    ferry_close(&draft->fd);
    // EINVAL is how a file system says that its folders need no syncing.
    return fsync(draft->folder_fd) == 0 || errno == EINVAL
               ? FERRY_OK
               : ferry_fail_file(error, "sync the folder of", draft->path);
}

void ferry_draft_close(ferry_draft *draft) {
    if (draft->fd >= 0 && is_named(draft, draft->fd)) {
        unlinkat(draft->folder_fd, draft->draft_name, 0);
    }
    ferry_close(&draft->fd);
    ferry_close(&draft->folder_fd);
    ferry_lock();
    ferry_node_unlink(&draft->fork_hook.node);
    ferry_unlock();
}
