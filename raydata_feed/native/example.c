#include "module.h"

PyMethodDef example_methods[] = {{0}};
