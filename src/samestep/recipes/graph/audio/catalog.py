"""The audio family's parts."""

_HERE = "samestep.recipes.graph.audio"

PARTS = {
    "networks": {
        "log_mel": f"{_HERE}.mel:LogMel",
        "speech_vae": f"{_HERE}.speech_vae:SpeechVae",
        "music_quantizer": f"{_HERE}.music_quantizer:MusicQuantizer",
    },
    "injectors": {"log_mel": f"{_HERE}.mel:LogMel", "discrete_token": f"{_HERE}.coding:DiscreteToken"},
    "losses": {"mel_mse": f"{_HERE}.scores:mel_mse"},
    "datasets": {"audio_folder": f"{_HERE}.datasets:AudioFolder", "audio_list": f"{_HERE}.datasets:AudioList"},
    "evaluators": {"mel_error": f"{_HERE}.scores:MelError", "code_use": f"{_HERE}.scores:CodeUse"},
    "pictures": {"mel": f"{_HERE}.pictures:draw_mel"},
    "predictors": {"audio_codes": f"{_HERE}.coding:AudioCodes"},
}
