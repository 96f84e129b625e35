/* Any bytes but NUL as plain ASCII, in the way of URLs. */
#pragma once

#include "common/util.h"

/* Writes up to three bytes for each of `text`, with no terminator, and returns their end. Letters,
 * digits, "-._~:[]" and `also_plain` stand for themselves. */
char *percent_encode(char *end, const char *text, const char *also_plain);

/* Reads up to `stop`, and passes it. Fails on a bad escape, a NUL, or a lack of room. */
bool percent_decode(const char **at, char stop, char *text, size_t capacity);

/* Of a digit in either case, or -1. */
int hex_value(char digit);
