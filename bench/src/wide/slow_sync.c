// For a process that preloads this, each sync takes SYNC_MICROS longer.

#include <sys/syscall.h>
#include <unistd.h>

int fsync(int fd) { return usleep(SYNC_MICROS), syscall(SYS_fsync, fd); }

int fdatasync(int fd) { return usleep(SYNC_MICROS), syscall(SYS_fdatasync, fd); }
