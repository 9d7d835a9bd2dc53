// A kernel that lives in the program's own header.
#pragma once

template <class T> inline T smooth(const T *values, long count, T sum) {
    for (long i = 0; i < count; i++) {
        sum = sum * 0.5 + values[i]; // the hot line
    }
    return sum;
}
