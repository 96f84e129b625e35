/* The host's libibverbs, opened at run time so that a host without it still has TCP. It is never
 * shipped with the daemon, because it loads only adapter drivers of its own release.
 *
 * library.c defines the ibv_ functions that the daemon calls, and passes each call on. The first
 * call is ibv_get_device_list, which opens the library, or fails with ELIBACC. */
#pragma once

/* Why ibv_get_device_list fails with ELIBACC. Any thread may ask, once it has failed so. */
const char *verbs_library_problem(void);
