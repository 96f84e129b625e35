/* A memfd whose name is this and "DEVICE:PORT" is used on that RDMA rail only. That is how
 * `tensorctl doctor --full` measures the rails one by one. */
#pragma once

#define RAIL_REGION_PREFIX "tensord-rail:"
