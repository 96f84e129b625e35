/* Users' text: checking it, shortening it, and showing it safely. */
#pragma once

#include "common/util.h"

#include <stdio.h>

/* The length of the valid UTF-8 sequence that `text` starts with, or 0. */
size_t utf8_sequence_size(struct bytes text);

bool utf8_is_valid(struct bytes text);

/* At most `limit` bytes of `text`, ending between characters. */
struct bytes utf8_cut(struct bytes text, size_t limit);

/* As much of it as fits in `capacity`, cut that way and terminated. */
void utf8_copy(char *copy, size_t capacity, struct bytes text);

/* `text` if it has at most `limit` bytes. Otherwise a copy in `room`, which holds that many, whose
 * middle is "[... 1234 bytes left out ...]". The count includes what earlier cuts left out there.
 */
struct bytes text_shorten(struct bytes text, size_t limit, void *room);

/* The columns that valid UTF-8 takes on a terminal. */
size_t text_columns(struct bytes text);

/* A terminated copy in which each byte outside a valid sequence is U+FFFD. NULs are kept, so
 * `size`, which may be NULL, gets the length. The caller frees it. NULL without memory. */
char *utf8_repair(struct bytes text, size_t *size);

/* Writes text that can neither start a line nor drive a terminal: controls, line separators,
 * direction overrides and stray bytes appear as \n, \x1b or \u202e. */
void text_print_escaped(FILE *stream, struct bytes text);

/* The same for encoded JSON, which has escaped the C0 controls itself. Its meaning is kept. */
void text_print_json(FILE *stream, struct bytes json);

/* Single-character edits from `a` to `b`, counting a swap as one; `limit + 1` if there are more. */
unsigned text_distance(struct bytes a, struct bytes b, unsigned limit);

/* "1.5 MiB", "812 B". */
struct short_text {
    char text[32];
};
struct short_text text_of_size(uint64_t size);

/* "1.24 s", "350 ms", "12 us". */
struct short_text text_of_duration(int64_t nanoseconds);
