/* A lane's beat for the streams whose frames differ only in their text and two counts.
 *
 * It parses no JSON. Python has decoded one frame of the stream and cut it into a pattern, and a
 * read that is not that pattern byte for byte goes back to Python untouched. `_beat.pyi` has the
 * interface. The gateway runs without this module, at a higher cost.
 */

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <structmember.h>

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

/* A longer read, or piece, is left to Python. */
enum { MOST_BYTES = 4096, MOST_DIGITS = 15 };
/* The first four are of the engine's frame, and the last two of the client's. */
enum { BEFORE_TEXT, BEFORE_TOTAL, BEFORE_OUTPUT, AFTER_OUTPUT, OPENING, CLOSING, PIECES };

/* One allocation, since each further one would be a cache miss for each frame. */
typedef struct {
    PyObject_VAR_HEAD
    int socket;
    long long output;
    double heard_at;
    int starts[PIECES + 1];
    char bytes[];
} Pattern;

typedef struct {
    const unsigned char *at, *end;
} Cursor;

static PyObject *pattern_type;

static const char *piece(const Pattern *pattern, int which) {
    return pattern->bytes + pattern->starts[which];
}

static int length(const Pattern *pattern, int which) {
    return pattern->starts[which + 1] - pattern->starts[which];
}

static int skip(Cursor *cursor, const char *expected, int count) {
    if (cursor->end - cursor->at < count || memcmp(cursor->at, expected, count))
        return 0;
    cursor->at += count;
    return 1;
}

static int skip_piece(Cursor *cursor, const Pattern *pattern, int which) {
    return skip(cursor, piece(pattern, which), length(pattern, which));
}

/* Lower-case digits with no leading zero, or else -1. */
static long long number(Cursor *cursor, int base) {
    long long value = 0;
    int count = 0;
    for (; cursor->at < cursor->end; cursor->at++, count++) {
        int c = *cursor->at;
        int digit = c >= '0' && c <= '9' ? c - '0' : c >= 'a' && c <= 'f' ? c - 'a' + 10 : base;
        if (digit >= base)
            break;
        if (count == MOST_DIGITS || (count && !value))
            return -1;
        value = value * base + digit;
    }
    return count ? value : -1;
}

/* The bytes of one well-formed UTF-8 character above ASCII, or else 0. */
static int wide_character(const Cursor *cursor) {
    const unsigned char *s = cursor->at;
    int count = s[0] < 0xC2 ? 0 : s[0] < 0xE0 ? 2 : s[0] < 0xF0 ? 3 : s[0] < 0xF5 ? 4 : 0;
    if (!count || cursor->end - s < count)
        return 0;
    int least = s[0] == 0xE0 ? 0xA0 : s[0] == 0xF0 ? 0x90 : 0x80;
    int most = s[0] == 0xED ? 0x9F : s[0] == 0xF4 ? 0x8F : 0xBF;
    for (int i = 1; i < count; i++, least = 0x80, most = 0xBF)
        if (s[i] < least || s[i] > most)
            return 0;
    return count;
}

/* Up to the closing quote of a JSON string, if msgspec would write the string the same way. */
static int skip_text(Cursor *cursor) {
    while (cursor->at < cursor->end && *cursor->at != '"') {
        int c = *cursor->at, count = c >= 0x80 ? wide_character(cursor) : c >= 0x20;
        if (c == '\\')
            count = cursor->end - cursor->at > 1 && memchr("\"\\nrtbf", cursor->at[1], 7) ? 2 : 0;
        if (!count)
            return 0;
        cursor->at += count;
    }
    return 1;
}

/* Joins the texts of a read's chunks in `text`, and gives their length. -1: not the pattern. */
static int match(const Pattern *pattern, Cursor read, char *text, long long *output) {
    int joined = 0;
    do {
        long long size = number(&read, 16);
        if (size < 0 || !skip(&read, "\r\n", 2) || size > read.end - read.at)
            return -1;
        Cursor event = {read.at, read.at + size};
        read.at = event.end;
        if (!skip(&read, "\r\n", 2) || !skip_piece(&event, pattern, BEFORE_TEXT))
            return -1;
        const unsigned char *start = event.at;
        if (!skip_text(&event))
            return -1;
        memcpy(text + joined, start, event.at - start);
        joined += (int)(event.at - start);
        if (!skip_piece(&event, pattern, BEFORE_TOTAL) || number(&event, 10) < 0
            || !skip_piece(&event, pattern, BEFORE_OUTPUT) || (*output = number(&event, 10)) < 0
            || !skip_piece(&event, pattern, AFTER_OUTPUT) || event.at != event.end)
            return -1;
    } while (read.at < read.end);
    return joined;
}

static PyObject *chunk_of(const Pattern *pattern, const char *text, int count) {
    char chunk[3 * MOST_BYTES + 32];
    int opening = length(pattern, OPENING), closing = length(pattern, CLOSING);
    char *at = chunk + sprintf(chunk, "%x\r\n", opening + count + closing);
    at = mempcpy(at, piece(pattern, OPENING), opening);
    at = mempcpy(at, text, count);
    at = mempcpy(at, piece(pattern, CLOSING), closing);
    at = mempcpy(at, "\r\n", 2);
    return PyBytes_FromStringAndSize(chunk, at - chunk);
}

/* Takes over the reference to `item`, which is NULL after an error. */
static int append(PyObject *list, PyObject *item) {
    int failed = !item || PyList_Append(list, item) < 0;
    Py_XDECREF(item);
    return failed ? -1 : 0;
}

static Pattern *pattern_at(PyObject *patterns, int descriptor) {
    if (descriptor >= PyList_Size(patterns))
        return NULL;
    PyObject *found = PyList_GetItem(patterns, descriptor);
    return Py_IS_TYPE(found, (PyTypeObject *)pattern_type) ? (Pattern *)found : NULL;
}

/* Sets `chunk` if the read is the pattern, and otherwise notes it in `left`. */
static int take(const struct epoll_event *event, Pattern *pattern, double now, PyObject *left,
                PyObject **chunk) {
    unsigned char data[MOST_BYTES];
    char text[MOST_BYTES];
    long long output = 0;
    int descriptor = event->data.fd;
    ssize_t size = 0;
    if (pattern && pattern->socket >= 0 && event->events == EPOLLIN)
        size = read(descriptor, data, sizeof data);
    if (size > 0 && size < MOST_BYTES) {
        int count = match(pattern, (Cursor){data, data + size}, text, &output);
        if (count >= 0) {
            if (!(*chunk = chunk_of(pattern, text, count)))
                return -1;
            pattern->output = output;
            pattern->heard_at = now;
            return 0;
        }
    }
    size = size < 0 ? 0 : size;
    return append(left, Py_BuildValue("iIy#", descriptor, event->events, data, size));
}

static int send_chunk(int descriptor, const Pattern *pattern, PyObject *chunk, PyObject *unsent) {
    const char *bytes = PyBytes_AsString(chunk);
    Py_ssize_t size = PyBytes_Size(chunk), sent = write(pattern->socket, bytes, size);
    sent = sent < 0 ? 0 : sent;
    if (sent == size)
        return 0;
    return append(unsent, Py_BuildValue("iy#", descriptor, bytes + sent, size - sent));
}

static PyObject *beat(PyObject *module, PyObject *arguments) {
    int epoll, most;
    double now;
    PyObject *patterns;
    if (!PyArg_ParseTuple(arguments, "iiO!d", &epoll, &most, &PyList_Type, &patterns, &now))
        return NULL;
    most = most < 1 ? 1 : most;
    struct epoll_event *events = PyMem_Malloc((size_t)most * sizeof *events);
    PyObject **chunks = PyMem_Calloc(most, sizeof *chunks);
    PyObject *left = PyList_New(0), *unsent = PyList_New(0), *result = NULL;
    int count = 0, failed = !events || !chunks || !left || !unsent;
    if (failed)
        PyErr_NoMemory();
    else if ((count = epoll_wait(epoll, events, most, 0)) < 0 && (failed = errno != EINTR))
        PyErr_SetFromErrno(PyExc_OSError);
    for (int i = 0; i < count && !failed; i++)
        failed = take(&events[i], pattern_at(patterns, events[i].data.fd), now, left, &chunks[i]);
    for (int i = 0; i < count; i++) {
        /* Looked up again, since the collector can run Python code wherever we allocate. */
        Pattern *pattern = chunks[i] && !failed ? pattern_at(patterns, events[i].data.fd) : NULL;
        if (pattern)
            failed = send_chunk(events[i].data.fd, pattern, chunks[i], unsent);
        Py_XDECREF(chunks[i]);
    }
    if (!failed)
        result = PyTuple_Pack(2, left, unsent);
    PyMem_Free(events);
    PyMem_Free(chunks);
    Py_XDECREF(left);
    Py_XDECREF(unsent);
    return result;
}

static PyObject *pattern_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    int socket;
    const char *p[PIECES];
    Py_ssize_t n[PIECES], total = 0;
    if (!PyArg_ParseTuple(arguments, "iy#y#y#y#y#y#", &socket, p, n, p + 1, n + 1, p + 2, n + 2,
                          p + 3, n + 3, p + 4, n + 4, p + 5, n + 5))
        return NULL;
    for (int i = 0; i < PIECES; total += n[i++])
        if (n[i] > MOST_BYTES)
            return PyErr_Format(PyExc_ValueError, "A piece has over %d bytes.", MOST_BYTES);
    Pattern *pattern = (Pattern *)PyType_GenericAlloc(type, total);
    if (!pattern)
        return NULL;
    pattern->socket = socket;
    for (int i = 0; i < PIECES; i++) {
        memcpy(pattern->bytes + pattern->starts[i], p[i], n[i]);
        pattern->starts[i + 1] = pattern->starts[i] + (int)n[i];
    }
    return (PyObject *)pattern;
}

static PyMemberDef members[] = {
    {"socket", T_INT, offsetof(Pattern, socket), 0, NULL},
    {"output", T_LONGLONG, offsetof(Pattern, output), READONLY, NULL},
    {"heard_at", T_DOUBLE, offsetof(Pattern, heard_at), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};
static PyType_Slot slots[] = {{Py_tp_new, pattern_new}, {Py_tp_members, members}, {0, NULL}};
static PyType_Spec spec = {
    "appliance.gateway._beat.Pattern", sizeof(Pattern), 1, Py_TPFLAGS_DEFAULT, slots,
};
static PyMethodDef functions[] = {{"beat", beat, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_beat", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__beat(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (!(pattern_type = PyType_FromSpec(&spec))
                   || PyModule_AddObjectRef(module, "Pattern", pattern_type) < 0
                   || PyModule_AddIntMacro(module, MOST_BYTES) < 0))
        Py_CLEAR(module);
    return module;
}
