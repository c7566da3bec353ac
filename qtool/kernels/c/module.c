/* The Python binding: takes buffers through the stable ABI, and releases the GIL around long work. */
#include <Python.h>

#include "call.h"

/* Elements. Getting the GIL back from another thread takes longer than a kernel needs for so few. */
enum { BRIEF_WORK = 1 << 17 };

static PyObject *paths(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (size_t index = 0; names && path_name(index); index++) {
        PyObject *name = PyUnicode_FromString(path_name(index));
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

/* Fills in the call's arrays. On failure too, the caller releases the first `array_count` views. */
static bool borrow_arrays(PyObject *arrays, const char *signature, kernel_call *call, Py_buffer *views) {
    if (!PyTuple_Check(arrays) || PyTuple_Size(arrays) > MOST_ARRAYS) {
        PyErr_SetString(PyExc_TypeError, "each call must be a tuple of the kernel's arrays");
        return false;
    }
    for (Py_ssize_t index = 0; index < PyTuple_Size(arrays); index++) {
        Py_buffer *view = &views[index];
        if (PyObject_GetBuffer(PyTuple_GetItem(arrays, index), view, PyBUF_C_CONTIGUOUS) < 0) return false;
        size_t item_size = (size_t)view->itemsize, count = item_size ? (size_t)view->len / item_size : 0;
        call->arrays[call->array_count++] = (kernel_array){view->buf, count, item_size, !view->readonly};
    }
    const char *fault = check_call(signature, call);
    if (fault) PyErr_Format(PyExc_ValueError, "%s, for a kernel that takes %s", fault, signature);
    return !fault;
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    const char *path, *name, *signature;
    PyObject *list;
    Py_ssize_t inner, first;
    if (!PyArg_ParseTuple(arguments, "ssO!nn", &path, &name, &PyList_Type, &list, &inner, &first)) return NULL;
    kernel_function kernel = find_kernel(path, name, &signature);
    if (!kernel) return PyErr_Format(PyExc_ValueError, "there is no kernel %s on the path %s", name, path);
    if (inner < 0 || first < 0) return PyErr_Format(PyExc_ValueError, "inner and first must not be negative");

    Py_ssize_t count = PyList_Size(list), borrowed = 0;
    struct {
        kernel_call call;
        Py_buffer views[MOST_ARRAYS];
    } *jobs = PyMem_Malloc((size_t)count * sizeof *jobs);
    if (!jobs) return PyErr_NoMemory();

    bool ready = true;
    for (; ready && borrowed < count; borrowed++) {
        PyObject *arrays = PyList_GetItem(list, borrowed);
        jobs[borrowed].call = (kernel_call){.inner = (size_t)inner, .first = (size_t)first};
        ready = arrays && borrow_arrays(arrays, signature, &jobs[borrowed].call, jobs[borrowed].views);
    }
    if (ready) {
        size_t elements = 0;
        for (Py_ssize_t job = 0; job < count; job++) elements += jobs[job].call.arrays[0].count;
        PyThreadState *state = elements > BRIEF_WORK ? PyEval_SaveThread() : NULL;
        for (Py_ssize_t job = 0; job < count; job++) {
            if (jobs[job].call.arrays[0].count) kernel(&jobs[job].call);
        }
        if (state) PyEval_RestoreThread(state);
    }
    for (Py_ssize_t job = 0; job < borrowed; job++) {
        for (size_t view = 0; view < jobs[job].call.array_count; view++) PyBuffer_Release(&jobs[job].views[view]);
    }
    PyMem_Free(jobs);
    return ready ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    {"paths", paths, METH_NOARGS, "The kernel paths that this CPU can run, fastest first."},
    {"run", run, METH_VARARGS, "run(path, kernel, calls, inner, first): runs a kernel on each tuple of arrays."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "qtool.kernels._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
