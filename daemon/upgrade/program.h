/* The installed program: whatever file is now at the path that started this process. */
#pragma once

#include "common/error.h"

#include <limits.h>
#include <sys/stat.h>

struct program {
    char path[PATH_MAX];
    char **arguments; /* this process's own, from the first on */
    struct stat file; /* as it was at program_look */
};

/* Call it at the start. `argv` must outlive the program. */
void program_init(struct program *program, char **argv);

/* These can block. program_look notes which file is installed, and program_exec refuses another. */
bool program_look(struct program *program, struct error *error);

/* Runs it as a child, with `flag` before the arguments, and kills it after `patience`. It must exit
 * with 0, and have printed `proof` on stderr. Otherwise the error has what it printed. */
bool program_check(const struct program *program, const char *flag, const char *proof,
                   int64_t patience, struct error *error);

/* Runs it in place of this process, with one more variable, "NAME=VALUE". Returns only false. */
bool program_exec(const struct program *program, const char *variable, struct error *error);
