/*
 * Makes a node's disk or threads misbehave. Load it with LD_PRELOAD, and name a directory in FAULTS.
 * Each fault is switched on by a file in that directory.
 *
 *   hang-sync     Every sync blocks for as long as the file exists.
 *   hang-NAME     The thread with this name blocks for as long as the file exists.
 *   hang-stderr   Writes to standard error block, as when nobody reads it, for as long as the file exists.
 *   fail-sync     The next sync of a journal file fails with EIO, and removes this file. As on Linux, the
 *                 data stays readable and the following sync succeeds.
 *   fail-read     A hard link. Every read of the linked file fails with EIO.
 *   trace         Gets a line for each write and sync of a journal file, so that a test can work out
 *                 which bytes a power failure would take: "write PATH OFFSET SIZE", "synced PATH" or
 *                 "failed PATH".
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ({ static void *real; (typeof(name) *)(real ?: (real = dlsym(RTLD_NEXT, #name))); })

static const char *switch_path(const char *name, char path[PATH_MAX]) {
    snprintf(path, PATH_MAX, "%s/%s", getenv("FAULTS"), name);
    return path;
}

static void block_while(const char *name) {
    char path[PATH_MAX];
    while (access(switch_path(name, path), F_OK) == 0) usleep(10000);
}

static bool is_journal(int fd, char path[PATH_MAX]) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = 0;
    return strstr(path, "/journal-") != NULL;
}

static void trace(const char *what, const char *file, const char *details) {
    char path[PATH_MAX];
    int fd = open(switch_path("trace", path), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0) return;
    dprintf(fd, "%s %s%s\n", what, file, details);
    close(fd);
}

static int sync_with(int (*real)(int), int fd) {
    char file[PATH_MAX], path[PATH_MAX];
    block_while("hang-sync");
    if (!is_journal(fd, file)) return real(fd);
    if (unlink(switch_path("fail-sync", path)) == 0) {
        trace("failed", file, "");
        errno = EIO;
        return -1;
    }
    int result = real(fd);
    if (result == 0) trace("synced", file, "");
    return result;
}

static bool fails_to_read(int fd) {
    char path[PATH_MAX];
    struct stat victim, file;
    return stat(switch_path("fail-read", path), &victim) == 0 && fstat(fd, &file) == 0 &&
           victim.st_dev == file.st_dev && victim.st_ino == file.st_ino && (errno = EIO);
}

int fsync(int fd) { return sync_with(REAL(fsync), fd); }

int fdatasync(int fd) { return sync_with(REAL(fdatasync), fd); }

ssize_t read(int fd, void *bytes, size_t size) { return fails_to_read(fd) ? -1 : REAL(read)(fd, bytes, size); }

ssize_t write(int fd, const void *bytes, size_t size) {
    if (fd == STDERR_FILENO) block_while("hang-stderr");
    return REAL(write)(fd, bytes, size);
}

ssize_t pread64(int fd, void *bytes, size_t size, off64_t offset) {
    return fails_to_read(fd) ? -1 : REAL(pread64)(fd, bytes, size, offset);
}

ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t offset) {
    char file[PATH_MAX], details[64];
    ssize_t written = REAL(pwrite64)(fd, bytes, size, offset);
    if (written > 0 && is_journal(fd, file)) {
        snprintf(details, sizeof details, " %lld %zd", (long long)offset, written);
        trace("write", file, details);
    }
    return written;
}

int epoll_wait(int fd, struct epoll_event *events, int count, int timeout) {
    char name[32] = "hang-";
    prctl(PR_GET_NAME, name + strlen(name));
    int ready = REAL(epoll_wait)(fd, events, count, timeout), error = errno;
    block_while(name);
    errno = error;
    return ready;
}
