"""`corelm check`."""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from corelm.configs.chat import ChatConfig
from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError, first_line
from corelm.server.cli.flags import engine_config, engine_parser, given_fields, parse_flags

if TYPE_CHECKING:
    from corelm.configs.ops import OpConfig
    from corelm.model.check.against_transformers import Diagnosis
    from corelm.model.load.plan import ModelPlan

PROMPT = (
    "The river rises in the hills above the old town and runs south for ninety miles. In spring it "
    "floods the meadows on both banks, and in a dry August a child can wade across it. The first "
    "bridge was built of wood, and the second, which still stands, of grey stone. Barges once "
    "carried wool and barley down to the coast, and came back with salt and coal. When the railway "
    "arrived, the trade died within ten years, and the warehouses stood empty until painters found "
    "that the light was good and the rent was low. Today most visitors come to walk the towpath."
)


def main(argv: Sequence[str]) -> None:
    about = "Compare each kernel with its native form, and each stage of a chat with transformers."
    parser = engine_parser("corelm check", about)
    parser.add_argument("--prompt", default=PROMPT, help="default: a few lines of English")
    parser.add_settings("chat", ChatConfig)
    flags = parse_flags(parser, argv)
    settings, chat = engine_config(flags), ChatConfig(**given_fields(ChatConfig, flags))

    from corelm.model.check.against_transformers import diagnose
    from corelm.model.load.plan import plan_model
    from corelm.model.start import start_unchecked

    plan = plan_model(settings)
    prompt, faults = _check_text(plan, settings, chat, flags.prompt)
    diagnosis = diagnose(plan, settings, prompt, start_unchecked)
    _print_table(diagnosis)
    for stage, fault in faults.items():
        print(f"{stage:61}{'WRONG' if fault else 'ok'}")
    if diagnosis.bfloat16_divergence and diagnosis.logits_agree:
        print(
            "\nThis model is sensitive to bfloat16: in it, transformers has a KL of "
            f"{diagnosis.bfloat16_divergence:.2g} too. --dtype float32 is more exact."
        )
    if plan.source.folder.is_file():
        print(
            "\ntransformers was given the config and the vocabulary as we read them from the file, "
            "so a mistake in the file itself does not show here."
        )
    if plan.source.quantization:
        print("\ntransformers was given the rounded weights, so this KL leaves their rounding out.")
    elif settings.quantization or settings.kv_cache_dtype == "int8":
        print(
            f"\nOn this prompt, quantization costs a mean KL of {diagnosis.divergence:.2g} from "
            "float32. Try --prompt with text of your own."
        )
    verdicts = [f"The stage that differs: {stage}. {why}" for stage, why in faults.items() if why]
    verdict = "\n".join([*verdicts, _verdict(diagnosis, settings, plan.ops)]).strip()
    print(f"\n{verdict or 'Every kernel is right, and every stage agrees with transformers.'}")
    sys.exit(bool(verdict))


def _check_text(
    plan: "ModelPlan", settings: EngineConfig, chat: ChatConfig, prompt: str
) -> tuple[list[int], dict[str, str]]:
    """The prompt's ids, and the first difference in each stage, if it has one."""
    from corelm.server.chat.template import ChatTemplate
    from corelm.server.cli.check_text import SAMPLES, TextCheck
    from corelm.server.engine.validation import RequestValidator

    validator, texts = RequestValidator(plan, settings, 1), (prompt, *SAMPLES)
    template = ChatTemplate(validator.tokenizer, chat)
    try:
        check = TextCheck(template, validator.tokenizer.folder, chat.chat_template)
        ends = validator.eos_token_ids.union(template.end_token_ids)
        stages = {
            "template": check.template(texts, dict(chat.default_chat_template_kwargs)),
            "tokenizer": check.tokenizer(texts),
            "stop tokens": check.stop_tokens(ends, plan.source.folder),
        }
        faults = {stage: next(differences, "") for stage, differences in stages.items()}
    except (OSError, ValueError) as error:
        raise StartError(f"transformers cannot read this model: {first_line(error)}") from error
    return validator.tokenizer.encode(prompt), faults


def _print_table(diagnosis: "Diagnosis") -> None:
    print(f"{'':30}{'calls':>6}{'worst error':>13}{'allowed':>10}")
    for op in dict.fromkeys(comparison.op for comparison in diagnosis.comparisons):
        own = [comparison for comparison in diagnosis.comparisons if comparison.op == op]
        worst = max(own, key=lambda comparison: (comparison.failed, comparison.error))
        status = "WRONG" if worst.failed else "ok"
        print(f"{op:30}{len(own):6}{worst.error:13.1e}{worst.tolerance:10.0e}  {status}")
    status = "ok" if diagnosis.logits_agree else "WRONG"
    name = "logits (KL from transformers)"
    print(f"{name:36}{diagnosis.divergence:13.1e}{diagnosis.allowed_divergence:10.0e}  {status}")


def _verdict(diagnosis: "Diagnosis", settings: EngineConfig, ops: "OpConfig") -> str:
    """Empty if all is well."""
    if wrong := [comparison for comparison in diagnosis.comparisons if comparison.failed]:
        entries = ops.without(*dict.fromkeys(comparison.op for comparison in wrong)).custom_ops
        return (
            f"The first wrong op is {wrong[0].op}, at {wrong[0].where}. {wrong[0].raised}\n"
            f"Work round it with: --compilation-config '{json.dumps({'custom_ops': entries})}'"
        )
    if not diagnosis.reference_is_finite:
        return "transformers gives NaN or infinity too: the weights are damaged. Fetch them again."
    if not diagnosis.logits_agree:
        hint = "--enforce-eager, then --dtype float32" if ops.compiled else "--dtype float32"
        hint = "without quantization" if settings.quantization else hint
        return f"The stage that differs: logits. No kernel is wrong. Try {hint}."
    return ""
