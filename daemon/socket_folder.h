/* What the daemon keeps in the file system besides its socket. Neither call is for the loop. */
#pragma once

#include "common/error.h"
#include "daemon/settings.h"

/* Makes the socket's folder. Call it once SIGTERM is handled: a private daemon gets that signal
 * from then on when its standard input closes. It does no harm after an upgrade. */
bool socket_folder_prepare(const struct settings *settings, struct error *error);

/* After the socket is gone. */
void socket_folder_clean(const struct settings *settings);
