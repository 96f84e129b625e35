/* Printing. Whatever came from a daemon, a peer or a file goes through here, so it stays text. */
#pragma once

#include "common/json.h"
#include "common/json_members.h"
#include "common/text.h"

#include <stdio.h>

/* Prints `value` to stdout and drops the reference. A NULL value is a lack of memory. */
bool print_json(json_t *value, struct error *error);

/* Formats, escapes the result, and ends the line. */
PRINTF_LIKE(2) void print_line(FILE *stream, const char *format, ...);

/* Escapes each line of a text whose line breaks are to be trusted, such as a report. */
void print_lines(FILE *stream, const char *text);

/* Members for people: bytes, seconds, and "dtype", "shape" and "dead" together. */
struct short_text member_size(const json_t *object, const char *key);
struct short_text member_duration(const json_t *object, const char *key);
struct tensor_meta_text member_meta(const json_t *object);
