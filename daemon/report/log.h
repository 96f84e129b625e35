/* The log: text or JSON lines on stderr, or journal fields. Any thread may write to it. Messages
 * may hold users' text, which is escaped here. */
#pragma once

#include "daemon/settings.h"

void log_configure(enum log_level level, enum log_format format);

PRINTF_LIKE(2) void log_message(enum log_level level, const char *format, ...);

#define log_error(...) log_message(LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...) log_message(LEVEL_WARNING, __VA_ARGS__)
#define log_info(...) log_message(LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) log_message(LEVEL_DEBUG, __VA_ARGS__)

/* Writes out what is still queued, waiting a short while at most. Call it before exiting. */
void log_flush(void);
