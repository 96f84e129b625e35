/* A reference as text: tensord://ADDRESS/NAMESPACE/NAME?step=7&id=BOOT.PUBLICATION */
#pragma once

#include "client/lib/op.h"

/* `key->peer` is the address. The caller frees the result. NULL without memory. */
char *reference_format(const struct op_key *key);

bool reference_parse(const char *text, struct tensord_reference *reference, struct error *error);
