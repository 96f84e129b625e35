/* Mapping shared memory so that its huge pages stay huge. Any thread. */
#pragma once

#include "common/util.h"

#define HUGE_PAGE_SIZE (2 * MIB)

/* As mmap with MAP_SHARED, but a mapping that could hold a huge page starts at a huge page's
 * boundary. Returns NULL and sets errno on failure. Undo it with munmap(base, size). */
uint8_t *aligned_map(int fd, size_t size, int protection);
