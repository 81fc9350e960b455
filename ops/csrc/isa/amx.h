// AVX-512 with VNNI, and AMX for products of bfloat16, and for integer products of many rows.
#pragma once
#include "avx512_vnni.h"
// The tiles need the names above.
#include "amx_tiles.h"
