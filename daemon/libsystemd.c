#include "daemon/libsystemd.h"

#include <dlfcn.h>
#include <pthread.h>

static struct libsystemd calls;
static bool is_complete;

static void open_library(void)
{
    void *library = dlopen("libsystemd.so.0", RTLD_NOW);
    if (!library)
        return;
    calls.is_socket_unix = dlsym(library, "sd_is_socket_unix");
    calls.journal_sendv = dlsym(library, "sd_journal_sendv");
    calls.listen_fds = dlsym(library, "sd_listen_fds");
    calls.notifyf = dlsym(library, "sd_notifyf");
    calls.watchdog_enabled = dlsym(library, "sd_watchdog_enabled");
    is_complete = calls.is_socket_unix && calls.journal_sendv && calls.listen_fds &&
                  calls.notifyf && calls.watchdog_enabled;
}

struct libsystemd *libsystemd(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    return is_complete ? &calls : NULL;
}
