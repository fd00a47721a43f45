#include "module.h"

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "raydata_feed._native",
    .m_doc = "The loops over records and rows. Every one releases the GIL and checks its bounds.",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyMethodDef *tables[] = {csv_methods, example_methods, framing_methods, lines_methods, shuffle_methods, tar_methods, padding_methods, gather_methods, mixing_methods};
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof tables / sizeof *tables; i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0) Py_CLEAR(module);
    return module;
}
