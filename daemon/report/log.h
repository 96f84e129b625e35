/* The log: text or JSON lines on stderr, or journal fields. Any thread may write to it. Messages
 * may hold users' text, which is escaped here. No call waits for the log's reader: entries are
 * queued, and dropped with a count when the queue is full. */
#pragma once

#include "daemon/settings.h"

#include <jansson.h>

/* Escaping all but ASCII keeps C1 controls and line separators out of the output. */
#define LOG_JSON_FLAGS (JSON_COMPACT | JSON_ENSURE_ASCII | JSON_ENCODE_ANY | JSON_REAL_PRECISION(9))

void log_configure(enum log_level level, enum log_format format);

PRINTF_LIKE(2) void log_message(enum log_level level, const char *format, ...);

#define log_error(...) log_message(LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...) log_message(LEVEL_WARNING, __VA_ARGS__)
#define log_info(...) log_message(LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) log_message(LEVEL_DEBUG, __VA_ARGS__)

/* Logs `text`, which is already escaped and whose further lines are indented. A JSON line has
 * `fields` under `name`; the journal has each as TENSORD_KEY. The caller keeps `fields`. */
void log_with_fields(enum log_level level, const char *text, const char *name, json_t *fields);

/* The time now, as "2025-01-31T12:00:00.123Z". */
struct log_time {
    char text[40];
};
struct log_time log_time_now(void);

/* Writes out what is still queued, waiting a short while at most. Call it before exiting. */
void log_flush(void);
