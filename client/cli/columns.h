/* A list of JSON objects as aligned columns on stdout. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#define COLUMNS_MAX 12

/* Prints one cell, unescaped. Nothing printed appears as "-". */
typedef void cell_printer(FILE *cell, const json_t *row, const char *key);

struct column {
    const char *title;
    const char *key;
    cell_printer *print;
};

cell_printer cell_plain;    /* a string, a number, or yes or no */
cell_printer cell_size;     /* bytes */
cell_printer cell_duration; /* seconds */
cell_printer cell_process;  /* the row's "process" and "pid" */

/* `columns` ends with a NULL title. The heading may be NULL. No rows print nothing at all. */
void print_columns(const char *heading, const struct column *columns, const json_t *rows);

#define COLUMNS(...) ((const struct column[]){__VA_ARGS__, {0}})
