#include "daemon/report/log.h"

#include "common/json.h"
#include "common/text.h"
#include "daemon/libsystemd.h"
#include "daemon/report/log_queue.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <syslog.h>
#include <unistd.h>

#define MESSAGE_MAX 4096
#define FLUSH_WAIT SECOND

enum output {
    OUTPUT_TEXT,
    OUTPUT_JSON,
    OUTPUT_JOURNAL,
};

struct log_entry {
    enum log_level level;
    struct bytes message;
    bool is_escaped;
    const char *name;
    json_t *fields; /* or NULL */
};

static const struct {
    const char *name;
    int priority;
} levels[] = {
    [LEVEL_ERROR] = {"error", LOG_ERR},
    [LEVEL_WARNING] = {"warning", LOG_WARNING},
    [LEVEL_INFO] = {"info", LOG_INFO},
    [LEVEL_DEBUG] = {"debug", LOG_DEBUG},
};

static _Atomic enum log_level lowest_level = LEVEL_INFO;
static _Atomic enum output chosen_output = OUTPUT_TEXT;

/* The variable is inherited, so it counts only if it names our own stderr. */
static bool stderr_is_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    if (!stream || fstat(STDERR_FILENO, &status) < 0)
        return false;
    char ours[48];
    snprintf(ours, sizeof(ours), "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    return strcmp(stream, ours) == 0;
}

void log_configure(enum log_level level, enum log_format format)
{
    lowest_level = level;
    if (format == FORMAT_AUTO && stderr_is_journal() && libsystemd())
        chosen_output = OUTPUT_JOURNAL;
    else
        chosen_output = format == FORMAT_JSON ? OUTPUT_JSON : OUTPUT_TEXT;
}

struct log_time log_time_now(void)
{
    struct timespec now;
    struct tm parts;
    clock_gettime(CLOCK_REALTIME, &now);
    gmtime_r(&now.tv_sec, &parts);
    struct log_time result;
    size_t size = strftime(result.text, sizeof(result.text), "%Y-%m-%dT%H:%M:%S", &parts);
    snprintf(result.text + size, sizeof(result.text) - size, ".%03dZ",
             (int)(now.tv_nsec / MILLISECOND));
    return result;
}

static void print_message(FILE *stream, const struct log_entry *entry)
{
    if (entry->is_escaped)
        fwrite(entry->message.data, 1, entry->message.size, stream);
    else
        text_print_escaped(stream, entry->message);
}

static bool print_text(FILE *stream, const struct log_entry *entry)
{
    fprintf(stream, "%s %s: ", log_time_now().text, levels[entry->level].name);
    print_message(stream, entry);
    return fputc('\n', stream) != EOF;
}

static bool print_json(FILE *stream, const struct log_entry *entry)
{
    json_t *line = json_pack("{ss ss so}", "time", log_time_now().text, "level",
                             levels[entry->level].name, "message", json_of_bytes(entry->message));
    if (entry->fields)
        json_object_set(line, entry->name, entry->fields);
    bool printed = line && json_print(stream, line, LOG_JSON_FLAGS);
    json_decref(line);
    return printed && fputc('\n', stream) != EOF;
}

static void print_journal_field(FILE *stream, const char *key, const json_t *value)
{
    fputs("TENSORD_", stream);
    for (; *key; key++)
        fputc(toupper((unsigned char)*key), stream);
    fputc('=', stream);
    if (json_is_string(value))
        text_print_escaped(stream, (struct bytes){(const uint8_t *)json_string_value(value),
                                                  json_string_length(value)});
    else
        json_print(stream, value, LOG_JSON_FLAGS);
    fputc('\0', stream);
}

static bool print_journal(FILE *stream, const struct log_entry *entry)
{
    fputs("MESSAGE=", stream);
    print_message(stream, entry);
    fprintf(stream, "%cPRIORITY=%d%cSYSLOG_IDENTIFIER=tensord%c", 0, levels[entry->level].priority,
            0, 0);
    const char *key;
    json_t *value;
    json_object_foreach (entry->fields, key, value)
        if (!json_is_null(value))
            print_journal_field(stream, key, value);
    return true;
}

static bool submit(const struct log_entry *entry)
{
    char *data = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&data, &size);
    if (!stream)
        return false;
    enum output output = chosen_output;
    bool printed = output == OUTPUT_JOURNAL ? print_journal(stream, entry)
                   : output == OUTPUT_JSON  ? print_json(stream, entry)
                                            : print_text(stream, entry);
    if (fclose(stream) != 0 || !printed || !data) {
        free(data);
        return false;
    }
    return log_queue_push(data, size, output == OUTPUT_JOURNAL);
}

static void announce_loss(uint64_t count)
{
    char text[96];
    snprintf(text, sizeof(text),
             "%" PRIu64 " log entries were dropped: the log was read too slowly", count);
    submit(&(struct log_entry){.level = LEVEL_WARNING, .message = bytes_of_string(text)});
}

void log_message(enum log_level level, const char *format, ...)
{
    if (level > lowest_level)
        return;
    /* The spare bytes show where a character ends. */
    char text[MESSAGE_MAX + 8] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    struct bytes message = utf8_cut(bytes_of_string(text), MESSAGE_MAX);
    if (!submit(&(struct log_entry){.level = level, .message = message}))
        log_queue_count_loss(announce_loss);
}

void log_with_fields(enum log_level level, const char *text, const char *name, json_t *fields)
{
    struct log_entry entry = {level, bytes_of_string(text), true, name, fields};
    if (level <= lowest_level && !submit(&entry))
        log_queue_count_loss(announce_loss);
}

void log_flush(void)
{
    log_queue_drain(FLUSH_WAIT);
}
