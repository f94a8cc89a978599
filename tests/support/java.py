"""Compile and run the Java host against a stub of LiteRT's Java API that forwards calls to Python."""

import os
import subprocess
from pathlib import Path

import numpy as np

from tests.support.toolchains import require_tools

JSON_JAR = Path("/usr/share/java/com.android.json.jar")


def compile_java(sources, output_directory):
    """Compile `sources` into `output_directory`, and return the classpath that runs them."""
    require_tools("javac", "java", JSON_JAR)
    subprocess.run(["javac", "-Werror", "-cp", JSON_JAR, "-d", output_directory, *sources], check=True)
    return f"{output_directory}{os.pathsep}{JSON_JAR}"


def run_java_program(classpath, model_path, *arguments, transform_output=lambda y: y):
    """Run `java` with `arguments`, and serve its interpreter calls with LiteRT on `model_path`.

    `transform_output` is applied to each output tensor, to simulate a faulty runtime. Return the fields
    after the first of every other line that the program prints, and its exit status.
    """
    # Imported here because conftest.py imports this module on every backend.
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model_path))
    interpreter.allocate_tensors()
    input_details = interpreter.get_input_details()
    output_details = interpreter.get_output_details()
    printed_lines = []
    command = ["java", "-cp", classpath, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for tensor_details in (input_details, output_details):
            byte_counts = [interpreter.get_tensor(details["index"]).nbytes for details in tensor_details]
            print(*byte_counts, file=process.stdin, flush=True)
        for request, *fields in map(str.split, process.stdout):
            if request == "invoke":
                for details, hex_data in zip(input_details, fields, strict=True):
                    x = np.frombuffer(bytes.fromhex(hex_data), details["dtype"])
                    interpreter.set_tensor(details["index"], x.reshape(details["shape"]))
                interpreter.invoke()
                for details in output_details:
                    y = transform_output(interpreter.get_tensor(details["index"]))
                    print(y.tobytes().hex(), file=process.stdin, flush=True)
            elif request == "reset":
                input_name, output_name = fields[:2]
                inputs = {input_name: np.zeros(1, "float32")}
                # `invoke` raises an error while a signature runner is alive, so keep no reference to it.
                assert output_name in interpreter.get_signature_runner("reset")(**inputs)
            else:
                printed_lines.append(fields)
    return printed_lines, process.returncode
