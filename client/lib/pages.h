/* Memfds and their mappings. Any thread, with no lock. */
#pragma once

#include "common/error.h"

#define HUGE_PAGE_BYTES (2 * MIB)

struct pages {
    uint8_t *base;
    size_t size;
};

/* The host's memory. */
uint64_t pages_physical_bytes(void);

/* Makes a sealed memfd with every page present, huge where possible, and maps it. Returns the
 * descriptor, or -1. */
int pages_create(size_t size, struct pages *pages, struct error *error);

/* The size of a memfd. Fails if it is empty or can shrink. */
bool pages_measure(int fd, size_t *size, struct error *error);

/* Maps `size` bytes, aligned so that huge pages can be used. */
bool pages_map(int fd, size_t size, int protection, struct pages *pages, struct error *error);

/* Makes the pages present, so that this process's cgroup pays for them. Contents are kept. */
bool pages_touch(struct pages pages, struct error *error);

void pages_unmap(struct pages pages);
