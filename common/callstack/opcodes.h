/* The part of pickle protocol 2 that PyTorch's debug records use. */
#pragma once

enum pickle_opcode {
    PICKLE_MARK = '(',
    PICKLE_EMPTY_TUPLE = ')',
    PICKLE_STOP = '.',
    PICKLE_BININT = 'J',
    PICKLE_BININT1 = 'K',
    PICKLE_BININT2 = 'M',
    PICKLE_NONE = 'N',
    PICKLE_REDUCE = 'R',
    PICKLE_BINUNICODE = 'X',
    PICKLE_EMPTY_LIST = ']',
    PICKLE_GLOBAL = 'c',
    PICKLE_APPENDS = 'e',
    PICKLE_BINGET = 'h',
    PICKLE_LONG_BINGET = 'j',
    PICKLE_BINPUT = 'q',
    PICKLE_LONG_BINPUT = 'r',
    PICKLE_TUPLE = 't',
    PICKLE_PROTO = 0x80,
    PICKLE_TUPLE1 = 0x85,
    PICKLE_TUPLE2 = 0x86,
    PICKLE_TUPLE3 = 0x87,
    PICKLE_LONG1 = 0x8A,
};

#define PICKLE_PROTOCOL 2

/* The only global. Applied to a list of integers, it stands for that list. */
#define PICKLE_INT_LIST_GLOBAL "torch.jit._pickle\nbuild_intlist\n"

/* The first item of a .debug_pkl whose sources refer to a table of strings. */
#define STRING_TABLE_FORMAT "FORMAT_WITH_STRING_TABLE"

/* The tag of a call site that has no source range. */
#define TAG_NONE (-1)
