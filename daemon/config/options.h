/* The daemon's command line. */
#pragma once

#include "daemon/config/config.h"

enum action {
    ACTION_SERVE,
    ACTION_CHECK,
    ACTION_CHECK_KEY,
    ACTION_KEYS,
    ACTION_VERSION,
    ACTION_HELP,
};

struct options {
    enum action action;
    bool quiet;
    const char *key_to_check;
    struct config_source source; /* borrows from `argv` */
};

extern const char options_help[];

/* Call options_free whether or not it succeeds. */
bool options_parse(int argc, char **argv, struct options *options, struct error *error);
void options_free(struct options *options);
