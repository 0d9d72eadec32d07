// Fills the table of kernels. This file is compiled once for each instruction set, which
// SHARDKEEP_ISA names.
#include "train/cpu/kernels.h"

#include "train/cpu/simd/activation.h"
#include "train/cpu/simd/adam.h"
#include "train/cpu/simd/dropout.h"
#include "train/cpu/simd/product.h"
#include "train/cpu/simd/rows.h"
#include "train/cpu/simd/softmax.h"

namespace shardkeep::train::SHARDKEEP_ISA {

constinit const Kernels kKernels = {
    .name = SHARDKEEP_ISA_NAME,
    .panel_columns = kPanelColumns,
    .multiply = Multiply,
    .pack = Pack,
    .transpose = TransposeMatrix,
    .widen = WidenRow,
    .narrow = NarrowRow,
    .add = Add,
    .scale = Scale,
    .dot = Dot,
    .sum_squares = SumSquares,
    .rotate = Rotate,
    .drop = Drop,
    .normalize = Normalize,
    .normalize_backward = NormalizeBackward,
    .activate = Activate,
    .activate_backward = ActivateBackward,
    .largest = Largest,
    .sum_exp = SumExp,
    .scaled_exp = ScaledExp,
    .softmax_step = SoftmaxStep,
    .draw_mask = DrawMask,
    .multiply_elements = MultiplyElements,
    .softmax_backward = SoftmaxBackward,
    .adam = Adam,
};

}  // namespace shardkeep::train::SHARDKEEP_ISA
