"""Continues a prompt with a pretrained language model from KerasHub. DistilGPT2 is a 350 MB download."""

import sys
import time

import common


def count(model, text):
    return int(model.preprocessor.generate_preprocess(text)["padding_mask"].sum())


def main():
    parser = common.device_option(__doc__)
    parser.add_argument("prompt", nargs="?", default="The best thing about a graphics card is")
    parser.add_argument("--preset", default="hf://distilbert/distilgpt2", help="a name or a folder (%(default)s)")
    parser.add_argument("--tokens", type=common.positive, default=32, help="how many to add (default: %(default)s)")
    samplers = ["greedy", "beam", "top_k", "top_p"]
    parser.add_argument("--sampler", nargs="+", choices=samplers, default=samplers[:3], help="default: the first three")
    parser.add_argument("--seed", type=int, default=0, help="for top_k and top_p (default: %(default)s)")
    parser.add_argument("--quantize", type=str.lower, choices=["int8", "int4"], help="make the weights smaller")
    options = parser.parse_args()
    common.choose_device(options.device)
    import keras

    keras_hub = common.import_keras_hub()
    sys.stdout.reconfigure(errors="backslashreplace")  # A model can write what the console's code page lacks.
    with keras.device("cpu"):  # Float weights need not fit the GPU. The model moves there when it first generates.
        model = keras_hub.models.CausalLM.from_preset(options.preset)
        if options.quantize:
            model.quantize(options.quantize)
    known = count(model, options.prompt)
    for sampler in options.sampler:
        model.compile(sampler=sampler)
        for _ in range(3):  # The first two calls record the steps.
            keras.utils.set_random_seed(options.seed)
            start = time.perf_counter()
            text = model.generate(options.prompt, max_length=known + options.tokens)
            seconds = time.perf_counter() - start
        print(f"{sampler}: {text}")
        print(f"({min(count(model, text) - known, options.tokens) / seconds:.1f} tokens a second)", flush=True)


if __name__ == "__main__":
    main()
