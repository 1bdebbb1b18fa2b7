"""Lists of shapes as people and other tools write them, and what is said of each."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlgo import FormatError, MlgoError

DATA = Path(__file__).parents[1] / "data"
RIGHT = {
    "other_headers.csv": {"64,32,16,8 f16": 12},
    "blas_columns.csv": {"96,80,64,12 f16": 1},
    "torch_dtype.csv": {"8,320,640,1 f16": 1},
    "bf16.csv": {"8,320,640,1 bf16": 1},
    "tunableop.csv": {"8,320,640,1 f16": 1, "40,32,48,6 f32": 1},
    "two_sections.csv": {"96,80,64,1 f32": 1, "48,80,64,1 f32": 1, "32,1,64,1 f32": 1},
    "old_acl_tuner.csv": {"1,1000,512,1 f32": 1, "784,48,72,1 f32": 1, "20,64,32,1 f32": 1},
    "hipblaslt.log": {
        "8,320,640,3 f16": 1,
        "16,64,32,1 bf8+f8": 1,
        "24,96,32,1 bf8+f8": 1,
        "40,48,56,1 bf16": 1,
    },
    "rocblas.log": {"200,100,300,1 f32": 1, "40,32,48,6 f16": 1, "16,8,24,2 qasymm8": 1},
}
BENCH = "transA,transB,M,N,K,batch_count,rocblas-Gflops,us\n"


def sample(name):
    return (DATA / "lists" / name).read_text()


def counts(workload):
    return {str(problem): usage.count for problem, usage in workload.problems.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", RIGHT)
def test_each_list_in_each_unicode_encoding(load, name, encoding):
    assert counts(load(sample(name).replace("\n", "\r\n").encode(encoding), "list.txt")) == RIGHT[name]


def test_a_profile_as_powershell_saves_it(load):
    text = (DATA / "armnn/details.json").read_text().replace("conv3x3", "café")
    usages = load(text.encode("utf-16"), "profile.txt").problems.values()
    assert [usage.names for usage in usages] == [("café",), ("conv1x1",)]
    assert "are not UTF-8" in load(text.encode("cp1252")).assumed[1]


def test_another_encoding_is_named(load):
    with pytest.raises(FormatError, match=r"line 2: the byte 0xE9 is not UTF-8.*Windows-1252"):
        load((DATA / "lists/windows_1252.csv").read_bytes())


@pytest.mark.parametrize("own", ["bf16", "16", "c10::complex<float>", "float 8 (e4m3)"])
def test_the_flag_replaces_any_type(load, own):
    assert counts(load(f"m,n,k,dtype\n1,2,3,{own}\n1,2,3,f32\n", dtypes=["half"])) == {"1,2,3,1 f16": 2}


def test_without_the_flag_a_type_must_be_a_word(load):
    with pytest.raises(FormatError, match=r"line 3: the dtype is '16'.*--dtype"):
        load("m,n,k,dtype\n1,2,3,f16\n1,2,3,16\n")


@pytest.mark.parametrize(
    ("text", "right", "said"),
    [
        (
            "m,n,k,b,dtype,count,rocblas_gflops\n1,2,3,4,f16,5,6",
            {"1,2,3,4 f16": 5},
            ["column rocblas_gflops"],
        ),
        ("m,n,k,b,dtype,count\n1,2,3,4,f16,5", {"1,2,3,4 f16": 5}, []),
        ("1,2,3,4", {"1,2,3,4 f32": 1}, ["took dtype = f32, count = 1, since no column says otherwise"]),
        (
            "m,n,k,b,dtype,count\n1,2,3,,f16,1\n1,2,3,,,2",
            {"1,2,3,1 f16": 1, "1,2,3,1 f32": 2},
            ["took b = 1 in 2 rows", "took dtype = f32 in 1 row"],
        ),
        (
            "size_m,N (cols),K,Batch size,batch_count,Precision,Type,calls\n1,2,3,9,4,FP16,conv,5",
            {"1,2,3,4 f16": 5},
            [
                "read size_m as m, N (cols) as n, batch_count as b, Precision as dtype, calls as count",
                "ignored the columns Batch size, Type",
            ],
        ),
        ("Type,m,n,k,b,count\nconv,1,2,3,4,5", {"1,2,3,4 f32": 5}, ["column Type", "took dtype = f32"]),
        (
            "Convs\nname,m,n,k,b,dtype,count\na,1,2,3,4,f16,5\nrelu,,,\n#b,,,\n\nDense\nk,n,m\n1,2,3\nTotal,4,4",
            {"1,2,3,4 f16": 5, "3,2,1,1 f32": 1},
            [
                "header at line 8",
                "skipped lines 1, 4, 5, 7, 10",
                "b = 1 in 1 row",
                "dtype = f32",
                "count = 1",
            ],
        ),
        (
            "transA,m,n,k,b,dtype,count\nN,1,2,3,4,f16,5",
            {"1,2,3,4 f16": 5},
            ["ignored the column transA", "m and n are taken as written"],
        ),
    ],
)
def test_all_that_is_assumed_of_a_csv_is_said_and_no_more(load, text, right, said):
    workload = load(text)
    assert counts(workload) == right
    for words, line in zip(said, workload.assumed, strict=True):
        assert words in line


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("GemmTunableOp_float_NT,nt_25088_4096_64,Gemm_Hipblaslt_1219,1.262", "4096,25088,64,1 f32"),
        ("GemmAndBiasTunableOp_BFloat16_TN,tn_9_8_7_ld_7_7_9", "8,9,7,1 bf16"),
        ("GemmStridedBatchedTunableOp_double_TN,tn_9_8_7_B_6", "8,9,7,6 f64"),
        ("GemmTunableOp_tf32_NN,nn_9_8_7_ld_9_7_9,Default,0.1,- { M: 1, N: 2, K: 3 }", "8,9,7,1 f32"),
        ("GemmTunableOp_c10::complex<float>_NN,nn_9_8_7_ld_9_7_9", "8,9,7,1 complex64"),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_9_8_7_ld_7_7_9_rw_1_bias_BFloat16",
            "8,9,7,1 float8_e4m3fn",
        ),
        (
            "ScaledGemmTunableOp_Float8_e5m2fnuz_Float8_e4m3fnuz_Half_TN,tn_9_8_7",
            "8,9,7,1 float8_e4m3fnuz+float8_e5m2fnuz",
        ),
    ],
)
def test_each_operator_of_tunableop(load, row, problem):
    assert counts(load(f"{row}\n{row}\n")) == {problem: 1}


def test_logged_commands_are_counted(load):
    gemm = (
        "./rocblas-bench -f gemm_ex --transposeA T -m 9 -n 8 -k 7 --alpha -1 --a_type f16_r --b_type f16_r\n"
    )
    workload = load(
        f"step 1\n{gemm}./rocblas-bench -f axpy -r f32_r -n 4\n 50%|#####| {gemm}"
        "./rocblas-bench -f gemm_strided_batched -r d -m 3 -n 2 -k 1 --batch 4\n"
        "hipblaslt-bench --api_method c --grouped_gemm -m 1 -n 2 -k 3 -m 4 -n 5 -k 6 --batch_count 1\n"
    )
    assert counts(workload) == {"8,9,7,1 f16": 2, "2,3,1,4 f64": 1, "2,1,3,1 f16": 1, "5,4,6,1 f16": 1}
    assert "skipped line 3, as no GEMM" in workload.assumed[-1]


def test_a_bench_log_says_what_it_lacks(load):
    swapped, _, skipped, untyped = load(sample("rocblas.log")).assumed
    assert "column-major" in swapped
    assert "skipped lines 9, 12" in skipped
    assert "no type at line 3," in untyped


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("gemm_f32_49_1024_512", "49,1024,512,1 f32"),
        ("gemm_add_bias_broadcast_bias_fp_mixed_f16_16_32_36_2_8_g72_MP12", "16,32,8,72 f16"),
        ("gemm_3do_f16_28_48_14_2_72", "392,48,72,2 f16"),
        ("gemm_reshaped_f32_196_64_1_1_108_t800_MP4", "196,64,27,1 f32"),
        ("gemm_reshaped_3do_f16_14_8_14_1_864_g71_MP8", "196,8,27,1 f16"),
        ("gemmlowp_qasymm8_196_64_27", "196,64,27,1 qasymm8"),
        ("gemm_mm_reshaped_lhs_nt_rhs_t_f32_9_8_7_6_4_4_4_1_1_1_0", "9,8,7,6 f32"),
    ],
)
def test_older_tuner_ids(load, row, problem):
    workload = load(f"depthwise_convolution_3x3_f32_150_150_32;1;6;2\n{row};4;1;1\n")
    assert counts(workload) == {problem: 1}
    assert "skipped 1 row of kernels" in workload.assumed[-1]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("gemm_f32_1_2_3;1;1;1\ngemm_reshaped_f32_196_64_1_1_432;4;1;1", "not how they were packed"),
        ("gemm_f32_1_2_3;1;1;1\ngemmlowp_3do_qasymm8_14_64_27;4;1;1", "not its height"),
        ("gemm_f32_1_2_3;1;1;1\ngemm_qs8_14_64_27;4;1;1", "fixed-point"),
        ("GemmTunableOp_Half_NN,nn_1_2_3\nGemmTunableOp_Half_NN,nn_1_0_3", "empty"),
        ("GemmTunableOp_Half_NN,nn_1_2_3\nGroupedTunableOp_Half_NN,nn_1_2_3", "does not know"),
        (f"{BENCH}N,N,1,2,3,1,1,1\nN,N,1,2,3,0,1,1", "empty"),
    ],
)
def test_a_row_that_gives_no_shape_is_left_out(load, text, reason):
    workload = load(text)
    assert len(workload.problems) == 1
    assert [reason in row.reason for row in workload.left_out] == [True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Validator,PT_VERSION,2.6.0\n", "no GEMM to tune"),
        ("Validator,PT_VERSION,2.6.0\nGemmTunableOp_Half_NN,nn_1_2", "line 2: a truncated"),
        ("GemmStridedBatchedTunableOp_Half_NN,nn_1_2_3_B_", "line 1: a truncated"),
        ("GemmTunableOp_Half_NN,nn_1_2_99999999999", "line 1: k is '99999999999'"),
        (BENCH, "holds no GEMM's result"),
        (f"{BENCH}N,N,1,2,3,1", "line 2: a truncated"),
        (f"{BENCH}N,N,-1,2,3,1,1,1", "line 2: m is '-1'"),
        ("lws\ngemm_f32_1_1000;1;1;1", "line 2: a truncated"),
    ],
)
def test_a_damaged_list_says_where(load, text, cause):
    with pytest.raises(MlgoError, match=cause):
        load(text)


@given(st.sampled_from(list(RIGHT)), st.data())
def test_a_list_with_any_part_replaced_is_read_or_refused(load, name, data):
    text = sample(name)
    start = data.draw(st.integers(0, len(text)))
    patch = data.draw(st.text('0_,;()"\n\r\0 -', max_size=3))
    content = (text[:start] + patch + text[start + data.draw(st.integers(0, 40)) :]).encode()
    try:
        workload = load(content, "list.txt", dtypes=["f16"])
    except MlgoError as error:
        refusal = error
    else:
        assert all(min(problem.shape) >= 1 for problem in workload.problems)
        return
    assert isinstance(refusal, FormatError) or "has no GEMM to tune" in str(refusal)


def test_a_long_list_is_cut_in_the_table_and_whole_as_json(mlgo_cli, tmp_path):
    sizes = [1, 10_003, 2, *range(10_002, 2, -1)]
    (tmp_path / "long.csv").write_text("m,n,k\n" + "".join(f"{m},1,1\n" for m in sizes))
    _, *rows, more, total = mlgo_cli("shapes", "long.csv").stdout.splitlines()
    assert [int(row.split()[0]) for row in rows] == list(range(10_003, 3, -1))
    assert (more[:13], total) == ("and 3 lighter", "10,003 problems, 50,035,006 multiply-adds")
    assert [problem["m"] for problem in json.loads(mlgo_cli("shapes", "long.csv", "--json").stdout)] == sizes
