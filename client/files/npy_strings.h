/* Between NumPy's padded strings, of bytes ('S') or code points ('U'), and string tensors. */
#pragma once

#include "client/files/npy.h"
#include "client/files/sink.h"
#include "client/lib/tensord.h"

/* The user data of a tensor that came from an array of bytes, so that it goes back into one. */
#define NPY_BYTES_MARK "{\"numpy\":\"S\"}"

/* Strips the padding of the items that npy_read_data gave, and turns code points into UTF-8 in
 * place. `strings` gets one entry for each element, which points into `items`. */
bool npy_strings_unpad(const struct npy_header *header, uint8_t *items,
                       struct tensord_string *strings, struct error *error);

/* Writes a string tensor as a whole file: as bytes if `as_bytes` or if it is not all UTF-8. */
bool npy_strings_write(struct sink *sink, const struct tensor_meta *meta, const void *data,
                       bool as_bytes, struct error *error);
