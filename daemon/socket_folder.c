#include "daemon/socket_folder.h"

#include "common/socket_path.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

/* The job holds the pipe's other end, which the kernel closes however the job ends. */
static void stop_when_input_closes(void)
{
    struct stat input;
    if (fstat(STDIN_FILENO, &input) < 0 || !S_ISFIFO(input.st_mode))
        return;
    fcntl(STDIN_FILENO, F_SETOWN, getpid());
    fcntl(STDIN_FILENO, F_SETSIG, SIGTERM);
    fcntl(STDIN_FILENO, F_SETFL, O_ASYNC);
    struct pollfd closed_already = {.fd = STDIN_FILENO};
    if (poll(&closed_already, 1, 0) > 0)
        kill(getpid(), SIGTERM);
}

bool socket_folder_prepare(const struct settings *settings, struct error *error)
{
    if (settings->private_folder) {
        stop_when_input_closes();
        if (!socket_path_make_folder(settings->private_folder, error))
            return false;
    }
    if (settings->socket_is_default)
        return socket_path_default(&(struct socket_path){0}, true, error);
    if (strcmp(settings->socket, SOCKET_PATH_SYSTEM) == 0 && mkdir("/run/tensord", 0755) == 0)
        chmod("/run/tensord", 0755); /* whatever the umask */
    return true;
}

void socket_folder_clean(const struct settings *settings)
{
    if (settings->private_folder)
        rmdir(settings->private_folder);
    if (settings->socket_is_default)
        socket_path_remove_dead_link();
}
