#include "module.h"

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "raydata_feed._native",
    .m_doc = "The loops over records and rows. All check their bounds, and all but those of values/ release the GIL.",
    .m_size = -1,
};

void *new_buffer(PyObject *allocate, PyObject *owners, int64_t size) {
    PyObject *owner = PyObject_CallFunction(allocate, "L", (long long)size);
    Py_buffer view;
    void *memory = NULL;
    if (owner && PyObject_GetBuffer(owner, &view, PyBUF_WRITABLE) == 0) {
        if (view.len < size || !view.buf || (uintptr_t)view.buf % 8)
            PyErr_SetString(PyExc_ValueError, "allocate gave a buffer that is short or not aligned");
        else if (PyList_Append(owners, owner) == 0) memory = view.buf;
        PyBuffer_Release(&view);
    }
    Py_XDECREF(owner);
    return memory;
}

PyMODINIT_FUNC PyInit__native(void) {
    PyMethodDef *tables[] = {csv_methods,    example_methods, framing_methods, gather_methods, lines_methods,
                             mixing_methods, padding_methods, parquet_methods, shuffle_methods, tar_methods,
                             png_methods,    values_methods,  jpeg_methods,    json_values_methods,
                             categories_methods, jpeg_crop_methods, jpeg_pixels_methods};
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof tables / sizeof *tables; i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0) Py_CLEAR(module);
    PyObject *collector = module ? PyType_FromSpec(&collector_spec) : NULL;
    if (!collector || PyModule_AddObjectRef(module, "Collector", collector) < 0) Py_CLEAR(module);
    Py_XDECREF(collector);
    return module;
}
