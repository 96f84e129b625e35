/* Numbers with units, as people type them. Letter case and spaces around a unit do not matter.
 * On failure, each returns false and fills `error` with a line that quotes the text. */
#pragma once

#include "common/error.h"
#include "common/text.h"

/* "4096", "64G", "64 GiB", "1.5T". K, Ki and KiB are 1024; KB is 1000. */
bool units_parse_size(const char *text, uint64_t *size, struct error *error);

/* "5s", "500ms", "1h 30m", "2 minutes"; a bare number is seconds. Nanoseconds, up to DURATION_MAX.
 */
bool units_parse_duration(const char *text, int64_t *duration, struct error *error);

/* A whole number from 0 up: "4096", "65_536", "0x60", "4M". K is 1000. */
bool units_parse_count(const char *text, int64_t *count, struct error *error);

/* The shortest text that parses to exactly this value: "64G", "500ms". */
struct short_text units_format_size(uint64_t size);
struct short_text units_format_duration(int64_t duration);
