// A disk that can lose power, fill up, hang or fail, for a process that preloads this.
//
// SIGKILL keeps the page cache, so it cannot show a missing sync. Here each sync of something under $DISK_DATA copies
// it to $DISK_SYNCED instead: a file's bytes, or a folder's list of names. What is there is all that a power loss spares.
// A file in $DISK_SYNCED named "full", "hung", "failing" or "lying" makes the disk so for as long as it exists.

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *data;
static int synced = -1;
static pthread_mutex_t syncing = PTHREAD_MUTEX_INITIALIZER;

static int is(const char *fault) { return synced >= 0 && faccessat(synced, fault, F_OK, 0) == 0; }

static void must(int held, const char *what) {
    if (!held) {
        perror(what);
        abort();
    }
}

static int path_on_disk(int fd, char path[PATH_MAX]) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = 0;
    return data && strncmp(path, data, strlen(data)) == 0;
}

// Copies are named for their inode, so its number must never be given to another file.
static void pin(int dir, const char *name, const struct stat *file) {
    char pinned[32];
    snprintf(pinned, sizeof pinned, "pin-%llu", (unsigned long long)file->st_ino);
    if (!S_ISDIR(file->st_mode)) {
        linkat(dir, name, synced, pinned, 0);
    } else if (mkdirat(synced, pinned, 0700) == 0) {
        openat(dir, name, O_PATH | O_CLOEXEC);
    }
}

// Holes stay holes: fjall's journal is 64 MiB of them.
static void copy_bytes(int from, int to, off_t size) {
    static char buffer[1 << 16];
    for (off_t at = 0; (at = lseek(from, at, SEEK_DATA)) >= 0 && at < size;) {
        ssize_t got = pread(from, buffer, sizeof buffer, at);
        if (got <= 0) break;
        must(syscall(SYS_pwrite64, to, buffer, got, at) == got, "copying a synced file");
        at += got;
    }
    must(ftruncate(to, size) == 0, "sizing a synced file");
}

static void keep(int dir, const char *name, int with_contents);

static void copy_names(int from, int to, int with_contents) {
    DIR *names = fdopendir(dup(from));
    must(names != NULL, "listing a synced folder");
    for (struct dirent *entry; (entry = readdir(names));) {
        struct stat file;
        const char *name = entry->d_name;
        if (!strcmp(name, ".") || !strcmp(name, "..") || fstatat(from, name, &file, AT_SYMLINK_NOFOLLOW)) continue;
        pin(from, name, &file);
        dprintf(to, "%c %llu %s\n", S_ISDIR(file.st_mode) ? 'd' : 'f', (unsigned long long)file.st_ino, name);
        if (with_contents) keep(from, name, 1);
    }
    closedir(names);
}

static void keep(int dir, const char *name, int with_contents) {
    struct stat file;
    int from = openat(dir, name, O_RDONLY | O_CLOEXEC);
    if (from < 0) return;  // It has been deleted.
    must(fstat(from, &file) == 0, "fstat");
    pin(dir, name, &file);
    char kept[32], draft[40];
    snprintf(kept, sizeof kept, "%llu", (unsigned long long)file.st_ino);
    snprintf(draft, sizeof draft, "%s.draft", kept);
    int to = openat(synced, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    must(to >= 0, "opening a copy");
    S_ISDIR(file.st_mode) ? copy_names(from, to, with_contents) : copy_bytes(from, to, file.st_size);
    close(from);
    close(to);
    // Deleting first would lose the earlier copy to a kill in between.
    must(renameat(synced, draft, synced, kept) == 0, "renaming a copy");
}

// Whatever is there at the start has outlived the last power loss.
__attribute__((constructor)) static void start(void) {
    if ((data = getenv("DISK_DATA"))) {
        synced = open(getenv("DISK_SYNCED"), O_PATH | O_CLOEXEC);
        keep(AT_FDCWD, data, 1);
    }
}

int fsync(int fd) {
    char path[PATH_MAX];
    if (!path_on_disk(fd, path)) return syscall(SYS_fsync, fd);
    while (is("hung")) usleep(10000);
    if (is("failing")) return errno = EIO, -1;
    if (is("lying")) return 0;
    pthread_mutex_lock(&syncing);
    keep(AT_FDCWD, path, 0);
    pthread_mutex_unlock(&syncing);
    return 0;
}

int fdatasync(int fd) { return fsync(fd); }

static int is_full(int fd) {
    char path[PATH_MAX];
    return is("full") && path_on_disk(fd, path) && (errno = ENOSPC);
}

ssize_t write(int fd, const void *bytes, size_t count) { return is_full(fd) ? -1 : syscall(SYS_write, fd, bytes, count); }

ssize_t pwrite64(int fd, const void *bytes, size_t count, off64_t at) {
    return is_full(fd) ? -1 : syscall(SYS_pwrite64, fd, bytes, count, at);
}
