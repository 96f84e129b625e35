/* The kernel that copies many small pieces, as PTX, which the driver compiles for any GPU.
 *
 * tensord_copy_pieces(table, count) reads `count` struct gpu_piece: to, from and bytes, as 64-bit
 * words. Each warp takes one piece at a time, and moves it in the widest units that both addresses
 * and the size allow. A block's size must be a multiple of 32. */
#pragma once

#define CUDA_KERNEL_NAME "tensord_copy_pieces"

/* Few, so that the program's own kernels keep the GPU, but enough to have 192 KiB on the bus. */
#define CUDA_KERNEL_BLOCKS 24
#define CUDA_KERNEL_THREADS 512

/* clang-format off */
#define CUDA_KERNEL_LOOP(width, stride, type, value)   \
    "BY_" #width ":\n"                                 \
    "  mul.lo.u64 %at, %lane, " #width ";\n"           \
    "MORE_BY_" #width ":\n"                            \
    "  setp.ge.u64 %test, %at, %bytes;\n"              \
    "  @%test bra NEXT;\n"                             \
    "  add.u64 %address, %from, %at;\n"                \
    "  ld.global." type " " value ", [%address];\n"    \
    "  add.u64 %address, %to, %at;\n"                  \
    "  st.global." type " [%address], " value ";\n"    \
    "  add.u64 %at, %at, " #stride ";\n"               \
    "  bra MORE_BY_" #width ";\n"

#define CUDA_KERNEL_TEXT                                                                   \
    ".version 6.0\n"                                                                       \
    ".target sm_50\n"                                                                      \
    ".address_size 64\n"                                                                   \
    ".visible .entry " CUDA_KERNEL_NAME "(.param .u64 table, .param .u64 count)\n"         \
    "{\n"                                                                                  \
    "  .reg .pred %test;\n"                                                                \
    "  .reg .u32 %a, %b, %c, %d;\n"                                                        \
    "  .reg .u64 %table, %count, %piece, %lane, %warps, %to, %from, %bytes, %at;\n"        \
    "  .reg .u64 %address, %low;\n"                                                        \
    "  ld.param.u64 %table, [table];\n"                                                    \
    "  ld.param.u64 %count, [count];\n"                                                    \
    "  mov.u32 %a, %ctaid.x;\n"                                                            \
    "  mov.u32 %b, %ntid.x;\n"                                                             \
    "  mov.u32 %c, %tid.x;\n"                                                              \
    "  mov.u32 %d, %nctaid.x;\n"                                                           \
    "  mad.lo.u32 %a, %a, %b, %c;\n"                                                       \
    "  cvt.u64.u32 %piece, %a;\n"                                                          \
    "  and.b64 %lane, %piece, 31;\n"                                                       \
    "  shr.u64 %piece, %piece, 5;\n"                                                       \
    "  mul.wide.u32 %warps, %d, %b;\n"                                                     \
    "  shr.u64 %warps, %warps, 5;\n"                                                       \
    "PIECE:\n"                                                                             \
    "  setp.ge.u64 %test, %piece, %count;\n"                                               \
    "  @%test ret;\n"                                                                      \
    "  mad.lo.u64 %address, %piece, 24, %table;\n"                                         \
    "  ld.global.u64 %to, [%address];\n"                                                   \
    "  ld.global.u64 %from, [%address+8];\n"                                               \
    "  ld.global.u64 %bytes, [%address+16];\n"                                             \
    "  or.b64 %address, %to, %from;\n"                                                     \
    "  or.b64 %address, %address, %bytes;\n"                                               \
    "  and.b64 %low, %address, 3;\n"                                                       \
    "  setp.ne.u64 %test, %low, 0;\n"                                                      \
    "  @%test bra BY_1;\n"                                                                 \
    "  and.b64 %low, %address, 15;\n"                                                      \
    "  setp.ne.u64 %test, %low, 0;\n"                                                      \
    "  @%test bra BY_4;\n"                                                                 \
    CUDA_KERNEL_LOOP(16, 512, "v4.u32", "{%a, %b, %c, %d}")                                \
    CUDA_KERNEL_LOOP(4, 128, "u32", "%a")                                                  \
    CUDA_KERNEL_LOOP(1, 32, "u8", "%a")                                                    \
    "NEXT:\n"                                                                              \
    "  add.u64 %piece, %piece, %warps;\n"                                                  \
    "  bra PIECE;\n"                                                                       \
    "}\n"
/* clang-format on */
