/* Each source file of raydata_feed._native exports one table of functions, which module.c joins. */
#ifndef RAYDATA_FEED_MODULE_H
#define RAYDATA_FEED_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

extern PyMethodDef categories_methods[];
extern PyMethodDef csv_methods[];
extern PyMethodDef example_methods[];
extern PyMethodDef framing_methods[];
extern PyMethodDef lines_methods[];
extern PyMethodDef shuffle_methods[];
extern PyMethodDef tar_methods[];
extern PyMethodDef padding_methods[];
extern PyMethodDef parquet_methods[];
extern PyMethodDef png_methods[];
extern PyMethodDef jpeg_methods[];
extern PyMethodDef jpeg_crop_methods[];
extern PyMethodDef jpeg_pixels_methods[];
extern PyMethodDef gather_methods[];
extern PyMethodDef mixing_methods[];
extern PyMethodDef values_methods[];
extern PyMethodDef json_values_methods[];
extern PyType_Spec collector_spec;

/* Returns the memory of `allocate(size)` and appends its owner to `owners`. */
void *new_buffer(PyObject *allocate, PyObject *owners, int64_t size);

#endif
