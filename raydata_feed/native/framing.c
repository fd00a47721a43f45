#include "module.h"

PyMethodDef framing_methods[] = {{0}};
