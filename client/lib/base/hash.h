/* xxHash, compiled in, so that the library needs no libxxhash. */
#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>
