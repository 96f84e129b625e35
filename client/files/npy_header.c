/* The header of a .npy file is a Python dictionary with three keys, as text. */
#include "client/files/npy.h"

#include "common/dtype.h"

#include <ctype.h>
#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>

#define MAGIC "\x93NUMPY"
#define MAGIC_SIZE 6
#define DATA_ALIGNMENT 64
#define TYPE_SIZE 32
#define OUR_ORDER (__BYTE_ORDER == __LITTLE_ENDIAN ? '<' : '>')
#define OTHER_ORDER (__BYTE_ORDER == __LITTLE_ENDIAN ? '>' : '<')

/* The text is terminated, so no step needs to know where it ends. */
struct parser {
    const char *start;
    const char *next;
    struct error *error;

    char type[TYPE_SIZE];
    uint64_t dims[TENSOR_DIMS_MAX];
    size_t rank; /* may pass TENSOR_DIMS_MAX, which tensor_meta_init then refuses */
    bool is_fortran;
};

static void skip_space(struct parser *parser)
{
    parser->next += strspn(parser->next, " \t\r\n\f");
}

static bool take(struct parser *parser, const char *token)
{
    skip_space(parser);
    size_t size = strlen(token);
    if (strncmp(parser->next, token, size) != 0)
        return false;
    parser->next += size;
    return true;
}

static bool missing(struct parser *parser, const char *what)
{
    return error_set(parser->error, STATUS_INVALID_ARGUMENT,
                     "its .npy header is damaged: expected %s at character %td", what,
                     parser->next - parser->start + 1);
}

static bool parse_string(struct parser *parser, char *text, size_t capacity)
{
    take(parser, "u"); /* from Python 2 */
    char quote = *parser->next;
    const char *end = quote == '\'' || quote == '"' ? strchr(parser->next + 1, quote) : NULL;
    if (!end || (size_t)(end - parser->next) > capacity)
        return missing(parser, "a short string");
    *(char *)mempcpy(text, parser->next + 1, (size_t)(end - parser->next - 1)) = '\0';
    parser->next = end + 1;
    return true;
}

static bool parse_type(struct parser *parser)
{
    if (take(parser, "[") || take(parser, "("))
        return error_set(parser->error, STATUS_INVALID_ARGUMENT,
                         "it is a structured array; save each field as an array of its own");
    return parse_string(parser, parser->type, sizeof(parser->type));
}

static bool parse_order(struct parser *parser)
{
    parser->is_fortran = take(parser, "True");
    return parser->is_fortran || take(parser, "False") || missing(parser, "True or False");
}

static bool parse_shape(struct parser *parser)
{
    if (!take(parser, "("))
        return missing(parser, "a tuple");
    while (!take(parser, ")")) {
        if (!isdigit((unsigned char)*parser->next))
            return missing(parser, "a dimension");
        char *end;
        uint64_t size = strtoull(parser->next, &end, 10);
        parser->next = end + (*end == 'L'); /* from Python 2 */
        if (parser->rank < TENSOR_DIMS_MAX)
            parser->dims[parser->rank] = size;
        parser->rank++;
        if (!take(parser, ",") && *parser->next != ')')
            return missing(parser, "',' or ')'");
    }
    return true;
}

static bool parse_dictionary(struct parser *parser)
{
    static const struct {
        const char *key;
        bool (*parse)(struct parser *parser);
    } fields[] = {{"descr", parse_type}, {"fortran_order", parse_order}, {"shape", parse_shape}};
    bool seen[ARRAY_SIZE(fields)] = {0};

    if (!take(parser, "{"))
        return missing(parser, "'{'");
    while (!take(parser, "}")) {
        char key[32];
        if (!parse_string(parser, key, sizeof(key)))
            return false;
        size_t i = 0;
        while (i < ARRAY_SIZE(fields) && strcmp(key, fields[i].key) != 0)
            i++;
        if (i == ARRAY_SIZE(fields) || seen[i])
            return error_set(parser->error, STATUS_INVALID_ARGUMENT,
                             "its .npy header has an unknown or repeated key '%s'", key);
        seen[i] = true;
        if (!take(parser, ":"))
            return missing(parser, "':'");
        if (!fields[i].parse(parser))
            return false;
        if (!take(parser, ",") && *parser->next != '}')
            return missing(parser, "',' or '}'");
    }
    for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
        if (!seen[i])
            return error_set(parser->error, STATUS_INVALID_ARGUMENT, "its .npy header has no '%s'",
                             fields[i].key);
    skip_space(parser);
    return *parser->next == '\0' || missing(parser, "the end");
}

static bool refuse_type(const char *type, char kind, struct error *error)
{
    if (kind == 'O')
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "it is an object array, which holds pickles; convert it with astype()");
    const char *advice = kind == 'M' || kind == 'm' ? "save dates and durations as int64"
                         : kind == 'V' ? "save bfloat16 and float8 as .safetensors or raw bytes"
                                       : "convert it with astype()";
    return error_set(error, STATUS_INVALID_ARGUMENT, "no tensor has NumPy's type '%s'; %s", type,
                     advice);
}

/* The kind and size of a type, for each other way in which numpy.dtype spells it on 64-bit Linux.
 */
static const char *usual_spelling(const char *type)
{
    static const char *const spellings[][2] = {
        {"b1", " ? bool bool_ bool8 "},
        {"i1", " b int8 byte "},
        {"u1", " B uint8 ubyte "},
        {"i2", " h int16 short "},
        {"u2", " H uint16 ushort "},
        {"i4", " i int32 intc "},
        {"u4", " I uint32 uintc "},
        {"i8", " l q p n int64 int int_ intp int0 long longlong "},
        {"u8", " L Q P N uint64 uint uintp uint0 ulong ulonglong "},
        {"f2", " e float16 half "},
        {"f4", " f float32 single "},
        {"f8", " d float64 float float_ double "},
        {"c8", " F complex64 csingle singlecomplex "},
        {"c16", " D complex128 complex complex_ cdouble cfloat "},
        {"S1", " c "},
    };
    char word[TYPE_SIZE + 2];
    snprintf(word, sizeof(word), " %s ", type);
    for (size_t i = 0; !strchr(type, ' ') && i < ARRAY_SIZE(spellings); i++)
        if (strstr(spellings[i][1], word))
            return spellings[i][0];
    return type;
}

static bool describe(const struct parser *parser, struct npy_header *header, struct error *error)
{
    const char *type = parser->type;
    header->is_fortran = parser->is_fortran;
    header->is_swapped = *type == OTHER_ORDER;
    type += *type && strchr("<>|=", *type);
    type = usual_spelling(type);
    header->kind = (char)(*type == 'a' ? 'S' : *type);

    const struct dtype *dtype = dtype_by_numpy(type);
    if (dtype) {
        header->item_size = dtype->bits / 8;
        return tensor_meta_init(&header->meta, dtype->id, parser->dims, parser->rank, 0, error);
    }

    bool is_string = header->kind == 'S' || header->kind == 'U';
    size_t digits = is_string ? strspn(type + 1, "0123456789") : 0;
    if (digits == 0 || digits > 10 || type[1 + digits] != '\0')
        return refuse_type(parser->type, header->kind, error);
    header->item_size = strtoull(type + 1, NULL, 10) * (header->kind == 'U' ? 4 : 1);

    uint64_t elements;
    if (!tensor_meta_init(&header->meta, DTYPE_STRING, parser->dims, parser->rank, 0, error))
        return false;
    tensor_meta_elements(&header->meta, &elements);
    /* Items of size 0 take no room in the file, so a short header could name billions of them. */
    if (header->item_size == 0 && elements > 0)
        return refuse_type(parser->type, header->kind, error);
    if (__builtin_mul_overflow(elements, header->item_size, &header->meta.bytes) ||
        header->meta.bytes > INT64_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "its array of '%s' is too large", type);
    return true;
}

bool npy_has_magic(struct bytes start)
{
    return bytes_start_with(start, bytes_of_string(MAGIC));
}

static bool read_header_size(struct source *source, uint32_t *size, struct error *error)
{
    uint8_t start[MAGIC_SIZE + 2];
    if (!npy_has_magic(source_start(source)))
        return error_set(error, STATUS_INVALID_ARGUMENT, "it does not start as a .npy file does");
    if (!source_read(source, start, sizeof(start), error))
        return false;

    unsigned major = start[MAGIC_SIZE];
    unsigned minor = start[MAGIC_SIZE + 1];
    if (major < 1 || major > 3 || minor != 0)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "it has .npy version %u.%u; versions 1.0 to 3.0 are known", major, minor);
    *size = 0;
    if (!source_read(source, size, major == 1 ? 2 : 4, error))
        return false;
    *size = le32toh(*size);
    if (*size > NPY_HEADER_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "its .npy header has %" PRIu32 " bytes; the limit is %llu", *size,
                         NPY_HEADER_MAX);
    return true;
}

bool npy_read_header(struct source *source, struct npy_header *header, struct error *error)
{
    uint32_t size = 0;
    if (!read_header_size(source, &size, error))
        return false;
    char *text = calloc(size + 1, 1);
    if (!text)
        return error_no_memory(error);

    struct parser parser = {.start = text, .next = text, .error = error};
    bool is_read = source_read(source, text, size, error) && parse_dictionary(&parser) &&
                   describe(&parser, header, error);
    free(text);
    return is_read && source_expect(source, header->meta.bytes, error);
}

struct npy_preamble npy_preamble(const char *type, const struct tensor_meta *meta)
{
    struct npy_preamble result = {.data = MAGIC "\x01"};
    char *text = result.data + MAGIC_SIZE + 4;
    bool has_order = type[0] == 'U' || (type[0] != 'S' && strcmp(type + 1, "1") != 0);

    char *end = text + sprintf(text, "{'descr': '%c%.21s', 'fortran_order': False, 'shape': (",
                               has_order ? OUR_ORDER : '|', type);
    for (size_t i = 0; i < meta->rank; i++)
        end += sprintf(end, "%s%" PRIu64, i ? ", " : "", meta->dims[i]);
    end = stpcpy(end, meta->rank == 1 ? ",), }" : "), }");

    size_t used = (size_t)(end - result.data);
    result.size = roundup(used + 1, DATA_ALIGNMENT);
    memset(end, ' ', result.size - used);
    result.data[result.size - 1] = '\n';
    uint16_t text_size = htole16((uint16_t)(result.data + result.size - text));
    memcpy(text - sizeof(text_size), &text_size, sizeof(text_size));
    return result;
}
