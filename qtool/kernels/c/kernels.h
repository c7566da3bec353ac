/* The kernels are written once, in the primitives of scalar.c. Each path includes them after defining its own. */
#include "elements.h"
#include "products.h"
#include "quantize.h"
#include "requantize.h"
#include "requantize_f64.h"
#include "rsqrt.h"
#include "saturate.h"
#include "statistics.h"
#include "substitution.h"
#include "taps.h"
/* Builds on quantize.h and statistics.h. */
#include "rows.h"

const kernel_function PATH_KERNELS[] = {
#define KERNEL(name, signature) name,
#include "table.h"
#undef KERNEL
};
