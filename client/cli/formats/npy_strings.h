/* Between NumPy's padded strings, of bytes ('S') or code points ('U'), and string tensors. */
#pragma once

#include "client/cli/formats/npy.h"
#include "client/cli/formats/sink.h"
#include "client/lib/tensord.h"

/* The user data of a tensor that came from an array of bytes, so that it goes back into one. */
#define NPY_BYTES_MARK "{\"numpy\":\"S\"}"

/* Strips the padding of the items that npy_read_data gave, and turns code points into UTF-8 in
 * place. The result points into `items`, and the caller frees it. NULL on failure. */
struct tensord_string *npy_strings_unpad(const struct npy_header *header, uint8_t *items,
                                         struct error *error);

/* Writes a string tensor as a whole file: as bytes if `as_bytes` or if it is not all UTF-8. */
bool npy_strings_write(struct sink *sink, const struct tensor_meta *meta, const void *data,
                       bool as_bytes, struct error *error);
