/* Runs one integer product on Arm, for test_arm.py, since the emulator has no Python.
 * Arguments: dotprod or portable, rows, inputs, and the numbers of a PackedMatrix.
 * Standard input: 16 levels, the panels, then x. Standard output: the product, then every row of the matrix. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ops.h"

static void *read_input(size_t bytes) {
    void *data = malloc(bytes);
    if (fread(data, 1, bytes, stdin) != bytes) exit(1);
    return data;
}

static void write_result(Kernel kernel, const QuantisedLinear *layer, void *x, int rows, int width) {
    Call call = {.x = x, .out = malloc(sizeof(float) * rows * width), .rows = rows};
    kernel(layer, &call);
    fwrite(call.out, sizeof(float), rows * width, stdout);
}

int main(int count, char **arguments) {
    const IntegerKernels *kernels = strcmp(arguments[1], "dotprod") ? &portable_integers : &dotprod_integers;
    int n[10];
    for (int i = 0; i < 10; i++) n[i] = atoi(arguments[2 + i]);
    int rows = n[0], inputs = n[1], panels = n[2];
    const int8_t *levels = read_input(16);
    PackedMatrix matrix = {read_input(panels * n[3]), levels, NULL, n[3], n[4], n[5], n[6], n[7], n[8], n[9]};
    QuantisedLinear layer = {.parts = &matrix, .part_count = 1, .inputs = inputs, .outputs = matrix.outputs,
                             .blocks = (inputs + BLOCK - 1) / BLOCK};
    write_result(kernels->linear, &layer, read_input(sizeof(float) * rows * inputs), rows, matrix.outputs);

    int64_t tokens[matrix.outputs];
    for (int i = 0; i < matrix.outputs; i++) tokens[i] = i;
    write_result(kernels->lookup, &layer, tokens, matrix.outputs, inputs);
    return 0;
}
