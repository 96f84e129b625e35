#include "client/cli/columns.h"

#include "client/cli/output.h"

#include <stdlib.h>

/* A wider cell pushes the rest of its own row along, instead of widening all the others. */
#define WIDTH_MAX 48
#define CELL_SIZE 4096

void cell_plain(FILE *cell, const json_t *row, const char *key)
{
    const json_t *value = json_object_get(row, key);
    if (json_is_string(value))
        fwrite(json_string_value(value), 1, json_string_length(value), cell);
    else if (json_is_integer(value))
        fprintf(cell, "%lld", json_integer_value(value));
    else if (json_is_real(value))
        fprintf(cell, "%g", json_real_value(value));
    else if (json_is_boolean(value))
        fputs(json_is_true(value) ? "yes" : "no", cell);
}

void cell_size(FILE *cell, const json_t *row, const char *key)
{
    if (json_is_number(json_object_get(row, key)))
        fputs(member_size(row, key).text, cell);
}

void cell_duration(FILE *cell, const json_t *row, const char *key)
{
    if (json_is_number(json_object_get(row, key)))
        fputs(member_duration(row, key).text, cell);
}

void cell_process(FILE *cell, const json_t *row, const char *key)
{
    if (*member_text(row, key))
        fprintf(cell, "%s (pid %lld)", member_text(row, key), member_integer(row, "pid"));
}

/* Escaped, with the title standing in for a NULL row. Returns the number of characters. */
static size_t render(const struct column *column, const json_t *row, char text[static CELL_SIZE])
{
    char raw[CELL_SIZE / 4];
    size_t size = 0;
    FILE *cell = fmemopen(raw, sizeof(raw), "w");
    if (cell) {
        if (row)
            column->print(cell, row, column->key);
        else
            fputs(column->title, cell);
        fflush(cell);
        size = MIN((size_t)ftell(cell), sizeof(raw) - 1);
        fclose(cell);
    }

    memcpy(text, "-", 2);
    if (size > 0 && (cell = fmemopen(text, CELL_SIZE, "w"))) {
        text_print_escaped(cell, (struct bytes){(const uint8_t *)raw, size});
        fclose(cell);
    }
    size_t characters = 0;
    for (const char *at = text; *at; at++)
        characters += (*at & 0xC0) != 0x80;
    return characters;
}

static void print_row(const struct column *columns, const size_t *widths, const json_t *row,
                      const char *indent)
{
    fputs(indent, stdout);
    for (size_t i = 0; columns[i].title; i++) {
        char text[CELL_SIZE];
        size_t width = render(&columns[i], row, text);
        int padding = columns[i + 1].title ? (int)(widths[i] - MIN(width, widths[i])) + 2 : 0;
        printf("%s%*s", text, padding, "");
    }
    putchar('\n');
}

void print_columns(const char *heading, const struct column *columns, const json_t *rows)
{
    size_t count = json_array_size(rows);
    if (count == 0)
        return;
    size_t widths[COLUMNS_MAX] = {0};
    for (size_t row = 0; row <= count; row++) {
        for (size_t i = 0; columns[i].title; i++) {
            char text[CELL_SIZE];
            size_t width = render(&columns[i], json_array_get(rows, row), text);
            widths[i] = width > WIDTH_MAX ? widths[i] : MAX(widths[i], width);
        }
    }

    if (heading)
        printf("%s:\n", heading);
    print_row(columns, widths, NULL, heading ? "  " : "");
    for (size_t row = 0; row < count; row++)
        print_row(columns, widths, json_array_get(rows, row), heading ? "  " : "");
}
