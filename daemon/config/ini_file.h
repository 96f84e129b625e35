/* Reads an ini file as people save it. */
#pragma once

#include "daemon/config/entries.h"

#define INI_FILE_SIZE_MAX (4 * MIB)
#define INI_LINE_SIZE_MAX (256 * KIB) /* without its comment */

/* One thread at a time, since inih's options are global. `error` begins with the file and line. */
bool ini_file_read(json_t *entries, const char *path, struct error *error);
