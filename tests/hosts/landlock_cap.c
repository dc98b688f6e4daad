/* Preloaded, this makes Landlock look as it does in Ubuntu 24.04's Linux 6.8: version 4. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdint.h>

enum { CREATE_RULESET = 444, ASK_VERSION = 1, VERSION = 4, FILE_RIGHTS = 15 };

long syscall(long number, ...) {
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    long a[6];
    va_list given;
    va_start(given, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(given, long);
    va_end(given);

    if (number == CREATE_RULESET && a[0]) {
        const uint64_t *handled = (const uint64_t *)a[0]; /* files, network, scopes */
        if (a[1] > 16 && handled[2]) return errno = E2BIG, -1;
        if (handled[0] >> FILE_RIGHTS || (a[1] > 8 && handled[1] >> 2)) return errno = EINVAL, -1;
    }
    long result = real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
    if (number == CREATE_RULESET && (int)a[2] == ASK_VERSION && result > VERSION) return VERSION;
    return result;
}
