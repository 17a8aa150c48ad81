/* Datatypes remember how they were made, count their elements, and pack natively and as external32. */
#include "check.h"

#include <complex.h>
#include <limits.h>
#include <pthread.h>
#include <wchar.h>

/* A text with constants, which differ between the ABIs. */
#define WITH(...) (sprintf(formatted, __VA_ARGS__), formatted)
static char formatted[200];

/* The type has this combiner and these arguments. Frees it. */
static void decodes(MPI_Datatype type, int combiner, const char *arguments) {
    MPI_Count lengths[4], counts[16];
    MPI_Aint addresses[16];
    MPI_Datatype types[4];
    int integers[16], found;
    char text[200] = "";
    MPI_Type_get_envelope_c(type, &lengths[0], &lengths[1], &lengths[2], &lengths[3], &found);
    MPI_Type_get_contents_c(type, lengths[0], lengths[1], lengths[2], lengths[3], integers, addresses, counts, types);
    for (int i = 0; i < lengths[0]; i++) sprintf(strchr(text, 0), "i%d ", integers[i]);
    for (int i = 0; i < lengths[1]; i++) sprintf(strchr(text, 0), "a%ld ", (long)addresses[i]);
    for (int i = 0; i < lengths[2]; i++) sprintf(strchr(text, 0), "c%ld ", (long)counts[i]);
    for (int i = 0, length; i < lengths[3]; i++) MPI_Type_get_name(types[i], strchr(text, 0), &length);
    variant = text;
    CHECK(found == combiner && !strcmp(text, arguments));
    variant = "";
    MPI_Type_free(&type);
}

static void constructors_keep_their_arguments(void) {
    MPI_Datatype type, fields[] = {MPI_INT, MPI_2INT};
    int lengths[] = {2, 1}, starts[] = {0, 3}, sizes[] = {4, 6};
    MPI_Count large_lengths[] = {2, 1}, large_starts[] = {0, 3}, large_sizes[] = {4, 6};
    MPI_Aint bytes[] = {0, 24};
#define MADE(constructor, ...) (MPI_Type_##constructor(__VA_ARGS__, &type), type)
    decodes(MADE(dup, MPI_INT), MPI_COMBINER_DUP, "MPI_INT");
    decodes(MADE(contiguous, 3, MPI_INT), MPI_COMBINER_CONTIGUOUS, "i3 MPI_INT");
    decodes(MADE(vector_c, 3, 2, -4, MPI_INT), MPI_COMBINER_VECTOR, "c3 c2 c-4 MPI_INT");
    decodes(MADE(create_hvector, 3, 2, 40, MPI_INT), MPI_COMBINER_HVECTOR, "i3 i2 a40 MPI_INT");
    decodes(MADE(indexed, 2, lengths, starts, MPI_INT), MPI_COMBINER_INDEXED, "i2 i2 i1 i0 i3 MPI_INT");
    decodes(MADE(create_hindexed, 2, lengths, bytes, MPI_INT), MPI_COMBINER_HINDEXED, "i2 i2 i1 a0 a24 MPI_INT");
    decodes(MADE(create_indexed_block, 2, 1, starts, MPI_INT), MPI_COMBINER_INDEXED_BLOCK, "i2 i1 i0 i3 MPI_INT");
    decodes(MADE(create_hindexed_block, 2, 1, bytes, MPI_INT), MPI_COMBINER_HINDEXED_BLOCK, "i2 i1 a0 a24 MPI_INT");
    decodes(MADE(create_struct, 2, lengths, bytes, fields), MPI_COMBINER_STRUCT, "i2 i2 i1 a0 a24 MPI_INTMPI_2INT");
    decodes(MADE(create_resized, MPI_INT, -4, 12), MPI_COMBINER_RESIZED, "a-4 a12 MPI_INT");
    decodes(MADE(create_subarray_c, 2, large_sizes, large_lengths, large_starts, MPI_ORDER_C, MPI_INT),
            MPI_COMBINER_SUBARRAY, WITH("i2 i%d c4 c6 c2 c1 c0 c3 MPI_INT", MPI_ORDER_C));
    decodes(MADE(create_darray, 2, 1, 2, sizes, (int[]){MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_NONE},
                 (int[]){1, MPI_DISTRIBUTE_DFLT_DARG}, lengths, MPI_ORDER_FORTRAN, MPI_INT),
            MPI_COMBINER_DARRAY, WITH("i2 i1 i2 i4 i6 i%d i%d i1 i%d i2 i1 i%d MPI_INT", MPI_DISTRIBUTE_CYCLIC,
                                      MPI_DISTRIBUTE_NONE, MPI_DISTRIBUTE_DFLT_DARG, MPI_ORDER_FORTRAN));

    MPI_Datatype inner = vector_of(MPI_INT, 2, 5), outer = vector_of(inner, 3, 2);
    MPI_Type_free(&inner);
    MPI_Type_get_contents(outer, 3, 0, 1, (int[3]){0}, NULL, &inner);
    MPI_Type_free(&outer);
    decodes(inner, MPI_COMBINER_VECTOR, "i2 i1 i5 MPI_INT");
}

static void large_types_need_large_counts(void) {
    MPI_Datatype type;
    MPI_Count bytes, lower, extent;
    int small;
    MPI_Type_contiguous_c(3LL << 30, MPI_SHORT, &type);
    MPI_Type_size(type, &small);
    MPI_Type_size_x(type, &bytes);
    MPI_Type_get_true_extent_c(type, &lower, &extent);
    CHECK(small == MPI_UNDEFINED && bytes == 6LL << 30 && lower == 0 && extent == bytes);
    REFUSED(MPI_ERR_TYPE, "_c form", MPI_Type_get_envelope(type, &small, &small, &small, &small));
    MPI_Pack_size_c(2, committed(type), MPI_COMM_WORLD, &bytes);
    CHECK(MPI_Pack_size(1, type, MPI_COMM_WORLD, &small) == MPI_SUCCESS && small == MPI_UNDEFINED && bytes == 12LL << 30);
    CHECK(MPI_Type_contiguous_c(LLONG_MAX / 2, type, &type) != MPI_SUCCESS);
    REFUSED(MPI_ERR_COUNT, "-1", MPI_Type_vector(-1, 1, 1, MPI_INT, &type));
    MPI_Type_free(&type);
}

static void elements_are_counted_through_structs_and_pairs(void) {
    /* char, char, double, int, short; and again. */
    static const int ends[] = {0, 1, 2, 10, 14, 16, 17, 18, 26, 30, 32};
    MPI_Datatype type, fields[] = {MPI_CHAR, MPI_FLOAT, MPI_DOUBLE_INT, MPI_SHORT};
    MPI_Status status;
    MPI_Type_create_struct(4, (int[]){2, 0, 1, 1}, (MPI_Aint[]){0, 4, 8, 24}, fields, &type);
    MPI_Type_commit(&type);
    for (int bytes = 0, elements = 0, found; bytes <= 32; bytes++) {
        int whole = bytes == ends[elements];
        MPI_Status_set_elements(&status, MPI_BYTE, bytes);
        MPI_Get_elements(&status, type, &found);
        CHECK(found == (whole ? elements : MPI_UNDEFINED));
        MPI_Get_count(&status, type, &found);
        CHECK(found == (bytes % 16 ? MPI_UNDEFINED : bytes / 16));
        if (!whole) continue;
        MPI_Status_set_elements_x(&status, type, elements++);
        MPI_Get_count(&status, MPI_BYTE, &found);
        CHECK(found == bytes);
    }
    MPI_Type_free(&type);
}

static void packing_stays_within_its_buffer(void) {
    int data[] = {1, 2, 3, 4, 5}, packed[4] = {0}, back[5] = {0}, position = 4;
    MPI_Datatype odd = vector_of(MPI_INT, 3, 2);
    REFUSED(MPI_ERR_TRUNCATE, "4..16", MPI_Pack(data, 1, odd, packed, 15, &position, MPI_COMM_WORLD));
    CHECK(position == 4 && packed[1] == 0);
    MPI_Pack(data, 1, odd, packed, 16, &position, MPI_COMM_WORLD);
    CHECK(position == 16 && !memcmp(packed, (int[]){0, 1, 3, 5}, sizeof packed));
    position = 4;
    MPI_Unpack(packed, 16, &position, back, 1, odd, MPI_COMM_WORLD);
    CHECK(position == 16 && !memcmp(back, (int[]){1, 0, 3, 0, 5}, sizeof back));
    REFUSED(MPI_ERR_TRUNCATE, "16..20", MPI_Unpack(packed, 16, &position, back, 1, MPI_INT, MPI_COMM_WORLD));
    MPI_Type_free(&odd);
}

static void external32_is_big_endian_with_fixed_sizes(void) {
    struct record { long count; wchar_t letter; float complex z; long double x; } in = {-2, 0x20ac, 1 - 2 * I, -1.5L}, out = {0};
    static const unsigned char expected[30] = {0xff, 0xff, 0xff, 0xfe, 0x20, 0xac, 0x3f, 0x80, 0, 0, 0xc0, 0, 0, 0, 0xbf, 0xff, 0x80};
    unsigned char packed[30];
    MPI_Datatype type, fields[] = {MPI_LONG, MPI_WCHAR, MPI_C_COMPLEX, MPI_LONG_DOUBLE};
    MPI_Aint offsets[] = {0, offsetof(struct record, letter), offsetof(struct record, z), offsetof(struct record, x)};
    MPI_Aint bytes, written = 0, read = 0;
    MPI_Type_create_struct(4, (int[]){1, 1, 1, 1}, offsets, fields, &type);
    MPI_Pack_external_size("external32", 1, committed(type), &bytes);
    MPI_Pack_external("external32", &in, 1, type, packed, bytes, &written);
    CHECK(bytes == 30 && written == 30 && !memcmp(packed, expected, 30));
    MPI_Unpack_external("external32", packed, bytes, &read, &out, 1, type);
    CHECK(read == 30 && out.count == in.count && out.letter == in.letter && out.z == in.z && out.x == in.x);
    REFUSED(MPI_ERR_UNSUPPORTED_DATAREP, "native", MPI_Pack_external_size("native", 1, type, &bytes));
    MPI_Type_free(&type);
}

static void external32_refuses_what_it_cannot_hold(void) {
    struct { MPI_Datatype type; long fits, too_large; } cases[] = {
        {MPI_LONG, INT_MAX, INT_MAX + 1L}, {MPI_LONG, INT_MIN, INT_MIN - 1L},
        {MPI_UNSIGNED_LONG, UINT_MAX, UINT_MAX + 1L}, {MPI_WCHAR, 0xffff, 0x1f600},
    };
    for (int i = 0; i < LENGTH(cases); i++) {
        long back = 0, packed = 0;
        MPI_Aint written = 0, read = 0;
        REFUSED(MPI_ERR_CONVERSION, "does not fit",
                MPI_Pack_external("external32", &cases[i].too_large, 1, cases[i].type, &packed, 8, &written));
        CHECK(written == 0 && packed == 0);
        MPI_Pack_external("external32", &cases[i].fits, 1, cases[i].type, &packed, 8, &written);
        MPI_Unpack_external("external32", &packed, 8, &read, &back, 1, cases[i].type);
        CHECK(back == cases[i].fits && read == written);
    }
}

/* A struct that is grown field by field, of shorts and ints in turn, 8 bytes apart. */
static void *types_nest_deeply(void *unused) {
    enum { FIELDS = 20000 };
    static long data[FIELDS], back[FIELDS], packed[FIELDS];
    MPI_Datatype type, inner;
    MPI_Status status;
    MPI_Aint written = 0, read = 0;
    int elements;
    MPI_Type_dup(MPI_INT, &type);
    for (int i = 1; i < FIELDS; i++) {
        MPI_Datatype fields[] = {inner = type, i % 2 ? MPI_SHORT : MPI_INT};
        CHECK(MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8 * i}, fields, &type) == MPI_SUCCESS);
        MPI_Type_free(&inner);
        data[i] = i;
    }
    MPI_Type_commit(&type);
    MPI_Sendrecv(data, 1, type, 0, 0, back, 1, type, 0, 0, MPI_COMM_SELF, &status);
    MPI_Get_elements(&status, type, &elements);
    CHECK(elements == FIELDS && !memcmp(data, back, sizeof data));
    memset(back, 0, sizeof back);
    MPI_Pack_external("external32", data, 1, type, packed, sizeof packed, &written);
    MPI_Unpack_external("external32", packed, written, &read, back, 1, type);
    CHECK(written == 3 * FIELDS && !memcmp(data, back, sizeof data));
    MPI_Type_free(&type);
    return NULL;
}

static void on_a_small_stack(void *(*test)(void *)) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 256 << 10);
    CHECK(pthread_create(&thread, &small, test, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void predefined_types_are_found_by_their_properties(void) {
    MPI_Datatype type, again;
    int bytes, arguments[2];
    MPI_Type_match_size(MPI_TYPECLASS_COMPLEX, 16, &type);
    CHECK(type == MPI_COMPLEX16);
    MPI_Type_get_value_index(MPI_SHORT, MPI_INT, &type);
    CHECK(type == MPI_SHORT_INT);
    MPI_Type_create_f90_real(7, MPI_UNDEFINED, &type);
    MPI_Type_create_f90_real(7, MPI_UNDEFINED, &again);
    MPI_Type_size(type, &bytes);
    MPI_Type_get_contents(type, 2, 0, 0, arguments, NULL, NULL);
    CHECK(type == again && bytes == 8 && arguments[0] == 7 && arguments[1] == MPI_UNDEFINED);
    double sum = 1.5;
    MPI_Reduce_local((double[]){2}, &sum, 1, type, MPI_SUM);
    CHECK(sum == 3.5);
    REFUSED(MPI_ERR_TYPE, "predefined", MPI_Type_free(&type));
    REFUSED(MPI_ERR_ARG, "39", MPI_Type_create_f90_integer(39, &type));
    REFUSED(MPI_ERR_ARG, "3 bytes", MPI_Type_match_size(MPI_TYPECLASS_REAL, 3, &type));
}

int main(void) {
    begin();
    constructors_keep_their_arguments();
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    elements_are_counted_through_structs_and_pairs();
    large_types_need_large_counts();
    packing_stays_within_its_buffer();
    external32_is_big_endian_with_fixed_sizes();
    external32_refuses_what_it_cannot_hold();
    on_a_small_stack(types_nest_deeply);
    predefined_types_are_found_by_their_properties();
    return end();
}
