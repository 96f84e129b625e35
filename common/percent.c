#include "common/percent.h"

static const char hex_digits[] = "0123456789ABCDEF";

static bool is_plain(uint8_t byte, const char *also)
{
    return (byte >= '0' && byte <= '9') || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') ||
           strchr("-._~:[]", byte) || strchr(also, byte);
}

char *percent_encode(char *end, const char *text, const char *also_plain)
{
    for (const uint8_t *at = (const uint8_t *)text; *at; at++) {
        if (is_plain(*at, also_plain)) {
            *end++ = (char)*at;
        } else {
            *end++ = '%';
            *end++ = hex_digits[*at >> 4];
            *end++ = hex_digits[*at & 15];
        }
    }
    return end;
}

int hex_value(char digit)
{
    const char *found = digit ? strchr(hex_digits, digit >= 'a' ? digit - 'a' + 'A' : digit) : NULL;
    return found ? (int)(found - hex_digits) : -1;
}

bool percent_decode(const char **at, char stop, char *text, size_t capacity)
{
    size_t size = 0;
    for (; **at != stop; (*at)++) {
        int byte = (uint8_t)(*at)[0];
        if (byte == '%') {
            int high = hex_value((*at)[1]);
            int low = high < 0 ? -1 : hex_value((*at)[2]);
            byte = low < 0 ? 0 : high * 16 + low;
            *at += byte ? 2 : 0;
        }
        if (!byte || size + 1 == capacity)
            return false;
        text[size++] = (char)byte;
    }
    (*at)++;
    text[size] = '\0';
    return true;
}
