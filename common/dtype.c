#include "common/dtype.h"

#include <strings.h>

#define EXTENDED(code) (DTYPE_EXTENDED_BASE + (code))

/* The first rows are in TensorFlow's order, so that an id finds its row without a search. */
static const struct dtype types[] = {
    {1, "float32", 32, 2, "f4", "F32"},
    {2, "float64", 64, 2, "f8", "F64"},
    {3, "int32", 32, 0, "i4", "I32"},
    {4, "uint8", 8, 1, "u1", "U8"},
    {5, "int16", 16, 0, "i2", "I16"},
    {6, "int8", 8, 0, "i1", "I8"},
    {7, "string", 0, DLPACK_NONE, NULL, NULL},
    {8, "complex64", 64, 5, "c8", "C64"},
    {9, "int64", 64, 0, "i8", "I64"},
    {10, "bool", 8, 6, "b1", "BOOL"},
    {11, "qint8", 8, DLPACK_NONE, NULL, NULL},
    {12, "quint8", 8, DLPACK_NONE, NULL, NULL},
    {13, "qint32", 32, DLPACK_NONE, NULL, NULL},
    {14, "bfloat16", 16, 4, NULL, "BF16"},
    {15, "qint16", 16, DLPACK_NONE, NULL, NULL},
    {16, "quint16", 16, DLPACK_NONE, NULL, NULL},
    {17, "uint16", 16, 1, "u2", "U16"},
    {18, "complex128", 128, 5, "c16", NULL},
    {19, "float16", 16, 2, "f2", "F16"},
    {20, "resource", 0, DLPACK_NONE, NULL, NULL},
    {21, "variant", 0, DLPACK_NONE, NULL, NULL},
    {22, "uint32", 32, 1, "u4", "U32"},
    {23, "uint64", 64, 1, "u8", "U64"},
    {24, "float8_e5m2", 8, 12, NULL, "F8_E5M2"},
    {25, "float8_e4m3fn", 8, 10, NULL, "F8_E4M3"},
    {26, "float8_e4m3fnuz", 8, 11, NULL, "F8_E4M3FNUZ"},
    {27, "float8_e4m3b11fnuz", 8, 9, NULL, NULL},
    {28, "float8_e5m2fnuz", 8, 13, NULL, "F8_E5M2FNUZ"},
    {29, "int4", 8, DLPACK_NONE, NULL, NULL},
    {30, "uint4", 8, DLPACK_NONE, NULL, NULL},
    {EXTENDED(0), "int4_packed", 4, 0, NULL, NULL},
    {EXTENDED(1), "uint4_packed", 4, 1, NULL, NULL},
    {EXTENDED(5), "complex32", 32, 5, NULL, NULL},
    {EXTENDED(7), "float8_e3m4", 8, 7, NULL, NULL},
    {EXTENDED(8), "float8_e4m3", 8, 8, NULL, NULL},
    {EXTENDED(14), "float8_e8m0fnu", 8, 14, NULL, "F8_E8M0"},
    {EXTENDED(15), "float6_e2m3fn", 6, 15, NULL, "F6_E2M3"},
    {EXTENDED(16), "float6_e3m2fn", 6, 16, NULL, "F6_E3M2"},
    {EXTENDED(17), "float4_e2m1fn", 4, 17, NULL, "F4"},
};

const struct dtype *dtype_at(size_t position)
{
    return position < ARRAY_SIZE(types) ? &types[position] : NULL;
}

const struct dtype *dtype_by_id(uint32_t id)
{
    const struct dtype *type = dtype_at(id - 1);
    if (type && type->id == id)
        return type;
    for (size_t i = 0; (type = dtype_at(i)) && type->id != id; i++)
        continue;
    return type;
}

static const struct dtype *by_text(size_t column, const char *wanted)
{
    for (size_t i = 0; i < ARRAY_SIZE(types); i++) {
        const char *text = *(const char *const *)((const char *)&types[i] + column);
        if (text && strcmp(text, wanted) == 0)
            return &types[i];
    }
    return NULL;
}

const struct dtype *dtype_by_name(const char *name)
{
    static const char *const aliases[][2] = {
        {"half", "float16"}, {"float", "float32"}, {"double", "float64"}};
    for (size_t i = 0; i < ARRAY_SIZE(aliases); i++)
        if (strcasecmp(name, aliases[i][0]) == 0)
            name = aliases[i][1];
    for (size_t i = 0; i < ARRAY_SIZE(types); i++)
        if (strcasecmp(name, types[i].name) == 0)
            return &types[i];
    return NULL;
}

const struct dtype *dtype_by_numpy(const char *kind_and_size)
{
    return by_text(offsetof(struct dtype, numpy), kind_and_size);
}

const struct dtype *dtype_by_safetensors(const char *name)
{
    return by_text(offsetof(struct dtype, safetensors), name);
}

const struct dtype *dtype_by_dlpack(int code, unsigned bits)
{
    for (size_t i = 0; code != DLPACK_NONE && i < ARRAY_SIZE(types); i++)
        if (types[i].dlpack_code == code && types[i].bits == bits)
            return &types[i];
    return NULL;
}
