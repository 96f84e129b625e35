/* What each test program supplies to main.c. */
#pragma once

#include <check.h>

/* Adds the file's tests to `tests`. */
void add_tests(TCase *tests);
