/* inih splits keys from values. Alone, it would cut long lines and titles, take an indented line
 * for more of the last value, and keep comments, so it is fed lines that are already clean. */
#include "daemon/config/ini_file.h"

#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <ini.h>
#include <limits.h>
#include <stdlib.h>

struct reader {
    json_t *entries;
    const char *path;
    char *rest, *end;
    unsigned line;
    const char *section;
    struct error *error;
    bool failed;
};

/* What editors and web pages put in place of plain characters. */
static const struct {
    const char *typeset, *plain;
} lookalikes[] = {
    {u8"\uFEFF", ""},   {u8"\u200B", ""},   {u8"\u00A0", " "}, {u8"\u202F", " "},
    {u8"\u201C", "\""}, {u8"\u201D", "\""}, {u8"\u2018", "'"}, {u8"\u2019", "'"},
};

static char *read_whole(const char *path, size_t *size, struct error *error)
{
    FILE *file = fopen(path, "re");
    char *text = file ? malloc(INI_FILE_SIZE_MAX + 1) : NULL;
    *size = text ? fread(text, 1, INI_FILE_SIZE_MAX + 1, file) : 0;
    bool ok = (text && !ferror(file)) || error_set_errno(error, errno, "cannot read %s", path);
    if (ok && *size > INI_FILE_SIZE_MAX)
        ok = error_set(error, STATUS_INVALID_ARGUMENT, "%s is larger than %llu MiB", path,
                       INI_FILE_SIZE_MAX / MIB);
    if (file)
        fclose(file);
    if (ok)
        return text;
    free(text);
    return NULL;
}

/* Windows editors and PowerShell write UTF-16. What cannot be converted is refused for its NULs. */
static void convert_utf16(char **text, size_t *size)
{
    if (*size < 2 || (memcmp(*text, "\xFF\xFE", 2) != 0 && memcmp(*text, "\xFE\xFF", 2) != 0))
        return;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (converter == (iconv_t)-1)
        return;
    size_t left = *size, room = 2 * *size;
    char *converted = malloc(room + 1), *in = *text, *out = converted;
    if (converted && iconv(converter, &in, &left, &out, &room) != (size_t)-1) {
        free(*text);
        *text = converted;
        *size = (size_t)(out - converted);
    } else {
        free(converted);
    }
    iconv_close(converter);
}

static void replace_lookalikes(char *line)
{
    char *out = line;
    while (*line) {
        size_t i = (uint8_t)*line < 0x80 ? ARRAY_SIZE(lookalikes) : 0;
        while (i < ARRAY_SIZE(lookalikes) &&
               strncmp(line, lookalikes[i].typeset, strlen(lookalikes[i].typeset)) != 0)
            i++;
        if (i == ARRAY_SIZE(lookalikes)) {
            *out++ = *line++;
        } else {
            out = mempcpy(out, lookalikes[i].plain, strlen(lookalikes[i].plain));
            line += strlen(lookalikes[i].typeset);
        }
    }
    *out = '\0';
}

/* A comment or a quotation starts only between words, so "o'brien" and "/a#b" are plain text. */
static bool cut_comment(char *line, struct error *error)
{
    char before = ' ';
    for (char *at = line; *at; before = *at++) {
        if ((*at == '"' || *at == '\'') && strchr(" \t=,", before)) {
            at = strchr(at + 1, *at);
            if (!at)
                return error_set(error, STATUS_INVALID_ARGUMENT, "a quote is not closed");
        } else if ((*at == '#' || *at == ';') && strchr(" \t\"']", before)) {
            *at = '\0';
            break;
        }
    }
    return true;
}

/* Lines end in LF, CRLF or CR. */
static char *take_line(struct reader *reader)
{
    char *line = reader->rest;
    char *end = line + strcspn(line, "\r\n");
    reader->line++;
    if (!*end && end < reader->end) {
        error_set(reader->error, STATUS_INVALID_ARGUMENT,
                  "there is a NUL byte; save the file as UTF-8 text");
        return NULL;
    }
    reader->rest = end + (*end != '\0') + (end[0] == '\r' && end[1] == '\n');
    *end = '\0';
    replace_lookalikes(line);
    return cut_comment(line, reader->error) ? entry_unwrap(line) : NULL;
}

static bool read_title(struct reader *reader, char *line)
{
    char *last = line + strlen(line) - 1;
    if (*last != ']')
        return error_set(reader->error, STATUS_INVALID_ARGUMENT,
                         "expected [SECTION] on a line of its own, not \"%.100s\"", line);
    *last = '\0';
    reader->section = entries_open_section(reader->entries, entry_unwrap(line + 1), reader->error);
    return reader->section;
}

/* "KEY: VALUE" will do, but the colon of an address is no separator. */
static bool check_setting(const char *line, struct error *error)
{
    const char *separator = line + strcspn(line, "=:");
    if (separator == line || !*separator || (*separator == ':' && !strchr(" \t", separator[1])))
        return error_set(error, STATUS_INVALID_ARGUMENT, "expected KEY = VALUE, not \"%.100s\"",
                         line);
    if (strlen(line) >= INI_LINE_SIZE_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the line is longer than %llu KiB",
                         INI_LINE_SIZE_MAX / KIB);
    return true;
}

static int on_setting(void *argument, const char *section, const char *name, const char *value)
{
    (void)section;
    struct reader *reader = argument;
    char origin[PATH_MAX + 16];
    snprintf(origin, sizeof(origin), "%s:%u", reader->path, reader->line);
    /* Both point into the line, which inih lets a handler change. */
    struct config_entry entry = {entry_value(reader->section, (char *)value), origin, reader->path};
    reader->failed = !entries_set(reader->entries, reader->section, entry_unwrap((char *)name),
                                  entry, reader->error);
    return !reader->failed;
}

/* Upstream's inih fixes its options when it is built: lines of 200 bytes, a comment at a semicolon
 * even inside quotes, and more of the last value after an indent. */
static bool inih_would_misread(const char *line, size_t room)
{
    return strlen(line) + sizeof("\r\n") > room || strchr(line, ';') || isspace((uint8_t)*line);
}

static void split_without_inih(struct reader *reader, char *line)
{
    char *value = line;
    const char *name = strsep(&value, "=:");
    on_setting(reader, NULL, name, value);
}

static char *next_setting(char *buffer, int room, void *argument)
{
    struct reader *reader = argument;
    while (!reader->failed && reader->rest < reader->end) {
        char *line = take_line(reader);
        if (line && *line == '[')
            reader->failed = !read_title(reader, line);
        else if (!line || (*line && !check_setting(line, reader->error)))
            reader->failed = true;
        else if (inih_would_misread(line, (size_t)room))
            split_without_inih(reader, line);
        else if (*line)
            return memcpy(buffer, line, strlen(line) + 1);
    }
    return NULL;
}

bool ini_file_read(json_t *entries, const char *path, struct error *error)
{
    size_t size;
    char *text = read_whole(path, &size, error);
    if (!text)
        return false;
    convert_utf16(&text, &size);
    text[size] = '\0';

    struct reader reader = {entries, path, text, text + size, .section = "", .error = error};
    int result = ini_parse_stream(next_setting, &reader, on_setting, &reader);
    free(text);
    if (result != 0 && !reader.failed)
        error_set(error, STATUS_INVALID_ARGUMENT, "expected KEY = VALUE");
    return (result == 0 && !reader.failed) || error_prefix(error, "%s:%u", path, reader.line);
}
