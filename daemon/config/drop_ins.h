/* The folder FILE.d beside an ini file, whose files are read after it. */
#pragma once

#include "daemon/config/entries.h"
#include "daemon/settings.h"

/* Reads every NAME.ini in the byte order of the names. A missing folder is an empty one. Files that
 * look like settings but have another ending are noted in `ignored`. */
bool drop_ins_read(json_t *entries, const char *file, struct string_list *ignored,
                   struct error *error);
